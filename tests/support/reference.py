"""Lookups and update rules in float64, as loops over the formulas, sharing no code with the library."""

import math

import numpy as np

import torch_tpu_embed as te


def gains(weights, combiner):
    total = {"sum": 1.0, "mean": sum(weights), "sqrtn": math.sqrt(sum(w * w for w in weights))}[combiner]
    return [w / total if total else 0.0 for w in weights]


class ReferenceTable:
    def __init__(self, values, rule, combiner="sum"):
        self.values, self.rule, self.combiner = np.array(values, np.float64), rule, combiner
        start, shape = getattr(rule, "initial_accumulator_value", 0.0), self.values.shape
        self.slots = {
            te.SGD: {},
            te.Adagrad: {"accumulators": np.full(shape, start)},
            te.RowwiseAdagrad: {"accumulators": np.full(shape[0], start)},
            te.AdagradMomentum: {"accumulators": np.zeros(shape), "momenta": np.zeros(shape)},
            te.Adam: {"momenta": np.zeros(shape), "velocities": np.zeros(shape)},
            te.FTRL: {"accumulators": np.full(shape, start), "linears": np.zeros(shape)},
        }[type(rule)]
        self.gradients = {}

    def _entries(self, bags, weights):
        for sample, bag in enumerate(bags):
            for row, gain in zip(bag, gains(weights[sample] if weights else [1.0] * len(bag), self.combiner)):
                yield sample, row, gain

    def lookup(self, bags, weights=None):
        out = np.zeros((len(bags), self.values.shape[1]))
        for sample, row, gain in self._entries(bags, weights):
            out[sample] += gain * self.values[row]
        return out

    def backward(self, bags, gradient, weights=None):
        for sample, row, gain in self._entries(bags, weights):
            self.gradients[row] = self.gradients.get(row, 0) + gain * np.asarray(gradient[sample], np.float64)

    def step(self, rate=None):
        rule, zero = self.rule, np.zeros(self.values.shape[1])
        rate = rule.learning_rate if rate is None else rate
        for row in self.gradients if getattr(rule, "lazy_adam", True) else range(len(self.values)):
            g, old = self.gradients.get(row, zero), self.values[row].copy()
            if (clip := rule.clipvalue) is not None:
                g = np.clip(g, *(clip if isinstance(clip, tuple) else (-clip, clip)))
            new = getattr(self, f"_{type(rule).__name__.lower()}")(rule, row, old, g, rate)
            scale = rate if rule.multiply_weight_decay_factor_by_learning_rate else 1
            new -= (rule.weight_decay_factor or 0) * scale * old
            self.values[row] = np.clip(new, _or(rule.clip_weight_min, -np.inf), _or(rule.clip_weight_max, np.inf))
        self.gradients = {}

    def _sgd(self, rule, row, w, g, rate):
        return w - rate * g

    def _adagrad(self, rule, row, w, g, rate):
        self.slots["accumulators"][row] += g**2
        return w - rate * g / (np.sqrt(self.slots["accumulators"][row]) + rule.epsilon)

    def _rowwiseadagrad(self, rule, row, w, g, rate):
        self.slots["accumulators"][row] += np.mean(g**2)
        return w - rate * g / (np.sqrt(self.slots["accumulators"][row]) + rule.epsilon)

    def _adagradmomentum(self, rule, row, w, g, rate):
        a, m = self.slots["accumulators"], self.slots["momenta"]
        a[row] = a[row] + g**2 if rule.beta2 == 1 else rule.beta2 * a[row] + (1 - rule.beta2) * g**2
        s = g / (a[row] + rule.epsilon) ** (1 / rule.exponent)
        m[row] = rule.momentum * m[row] + s
        return w - rate * (rule.momentum * m[row] + s if rule.use_nesterov else m[row])

    def _adam(self, rule, row, w, g, rate):
        m, v = self.slots["momenta"], self.slots["velocities"]
        m[row] += (1 - rule.beta_1) * (g - m[row])
        v[row] += (1 - rule.beta_2) * (g**2 - v[row])
        root = np.sqrt(v[row] + rule.epsilon**2) if rule.sum_inside_sqrt else np.sqrt(v[row]) + rule.epsilon
        return w - rate * m[row] / root

    def _ftrl(self, rule, row, w, g, rate):
        a, z = self.slots["accumulators"], self.slots["linears"]
        before = a[row] ** -rule.learning_rate_power
        a[row] += g**2
        after = a[row] ** -rule.learning_rate_power
        unit = rate if rule.multiply_linear_by_learning_rate else 1
        linear = z[row] / unit + g - (after - before) * w / rate
        z[row] = linear * unit
        l1, l2 = rule.l1_regularization_strength, rule.l2_regularization_strength
        return (np.clip(linear, -l1, l1) - linear) / ((after + rule.beta) / rate + 2 * l2)


def _or(value, default):
    return default if value is None else value
