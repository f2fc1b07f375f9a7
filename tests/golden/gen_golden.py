"""Write golden embedding cases whose expected values come from real TensorFlow.

    python gen_golden.py --seed 1 --out golden.json

NumPy only draws inputs. Lookups run through TPUEmbeddingForServing. Training
differentiates that lookup with GradientTape, sums the gradient per table row and
hands it to one of TensorFlow's CPU optimizer kernels. Nothing here ran on a TPU.

The seed picks shapes, hyperparameters and feature combinations as well as values.
"output_shape" is null when unset; "gradients" are with respect to the activations;
training "expected" is the state after the last step. Compare with rtol=1e-4, atol=1e-5.

LEFT_OUT below lists what has no case, and why (--list-left-out prints it).
"""

import argparse
import json
import logging
import math
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import numpy as np
import tensorflow as tf

LEFT_OUT = {
    "no CPU kernel": [
        "AdagradMomentum",
        "Adam with sum_inside_sqrt=True (the default)",
        "clipvalue, clip_weight_min, clip_weight_max",
        "weight_decay_factor, multiply_weight_decay_factor_by_learning_rate",
        "use_gradient_accumulation=False",
        "QuantizationConfig",
        "pipeline_execution_with_tensor_core=True",
    ],
    "CPU and TPU disagree, or the TPU result is undocumented": [
        "dense rank >= 2 with a last axis other than 1 (CPU gathers, TPU raises)",
        "the CPU result shape for dense [..., 1] (CPU keeps that axis; cases use the TPU shape)",
        "dense ids on a sequence feature, and weights on a sequence feature (CPU raises)",
        "negative weights in sparse mean/sqrtn (CPU drops those entries)",
        "non-empty rows whose mean/sqrtn denominator is 0 (CPU gives 0, invalid on TPU)",
        "negative and out-of-range ids",
        "dense or sparse input whose output_shape differs from the input's own",
        "rank-3 sparse with max_sequence_length (TPU docs contradict the code)",
        "truncated ids and zero weights under Adam/FTRL (is the row touched?)",
    ],
    "not expressible in the schema": [
        "callable learning rates, per-table optimizers, None gradients (zeros stand in)",
        "validate_weights_and_indices=False",
    ],
}

api = tf.tpu.experimental.embedding
COMBINERS = ("sum", "mean", "sqrtn")
LOOKUP_SOURCE = "tf.tpu.experimental.embedding.TPUEmbeddingForServing.__call__"
SQUEEZE_NOTE = " (dense [..., 1] ids passed through tf.squeeze(axis=-1), giving the TPU output shape)"


# ---------------------------------------------------------------- drawing inputs


class Draw:
    """Seeded source of tables, feature layouts and batches."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, options):
        return options[self.int(0, len(options) - 1)]

    def floats(self, shape, low=-1.0, high=1.0):
        return np.round(self.rng.uniform(low, high, shape), 3).tolist()

    def table(self, combiner=None, dim=None, rows=(5, 11)):
        shape = (self.int(*rows), dim or self.int(2, 5))
        return {"values": self.floats(shape), "combiner": combiner or self.pick(COMBINERS)}

    def layout(self, form, table, batch, weights=None, empty=None, overflow=True):
        """The parts of a feature that stay fixed from one step to the next."""
        out = {
            "form": form,
            "table": table,
            "weights": weights,
            "empty": empty,
            "lead": [batch],
            "width": self.int(3, 5),
            "length": 0,
            "output_shape": None,
        }
        if form in ("dense3", "sparse3", "sparse3_shaped", "ragged_folded"):
            out["lead"] = [batch, self.int(2, 3)]
        elif form in ("sparse4", "ragged_folded3"):
            out["lead"] = [batch, self.int(1, 2), self.int(2, 3)]
        if form.endswith(("_shaped", "_folded", "_folded3")):
            out["output_shape"] = out["lead"]
        if "seq" in form:
            length = self.int(1, out["width"] - 1) if overflow else out["width"] + self.int(0, 2)
            if form == "ragged_seq_by_shape":
                out["output_shape"] = [batch, max(length, 2)]
            else:
                out["length"] = length
        return out

    def batch(self, layout, pool):
        """One INPUT. Ids come from `pool`; its two ends and repeats are forced in."""
        form, lead, width = layout["form"], layout["lead"], layout["width"]
        count = math.prod(lead)
        if form.startswith("dense"):
            ids = [self.pick(pool) for _ in range(count)]
            ids[0], ids[1], ids[-1] = pool[0], pool[-1], pool[0]
            return {
                "kind": "dense",
                "ids": np.reshape(ids, lead if form == "dense1" else [*lead, 1]).tolist(),
            }

        rows = [[self.pick(pool) for _ in range(self.int(1, width))] for _ in range(count)]
        blank = {
            None: [],
            "first": [0],
            "last": [count - 1],
            "ends": [0, count - 1],
            "middle": [count // 2],
            "all": range(count),
        }[layout["empty"]]
        for r in blank:
            rows[r] = []
        filled = [r for r in range(count) if rows[r]]
        if filled:
            wide = self.pick(filled)
            rows[wide] = [pool[0], pool[0]] + [self.pick(pool) for _ in range(width - 2)]
            others = [r for r in filled if r != wide]
            if others:
                rows[others[0]][0] = pool[0]
            rows[wide][-1] = pool[-1]

        ids = [i for row in rows for i in row]
        weights = None
        if layout["weights"]:
            weights = [w for row in rows for w in self.row_weights(len(row), layout["weights"])]
        if form.startswith("ragged"):
            splits = np.cumsum([0] + [len(row) for row in rows]).tolist()
            return {"kind": "ragged", "ids": ids, "row_splits": splits, "weights": weights}
        indices = []
        for r, row in enumerate(rows):
            columns = range(len(row))
            if form.endswith("_gaps"):
                columns = sorted(self.rng.choice(width, len(row), replace=False).tolist())
            indices += [[*map(int, np.unravel_index(r, lead)), c] for c in columns]
        return {"kind": "sparse", "indices": indices, "ids": ids, "shape": [*lead, width], "weights": weights}

    def row_weights(self, n, style):
        while True:
            weights = self.floats(n, -2.0, 1.5) if style == "signed" else self.floats(n, 0.1, 2.5)
            if style == "some_zero" and n > 1:
                weights[self.int(0, n - 1)] = 0.0
            if n == 0 or style != "signed" or abs(sum(weights)) > 0.4:
                return weights


def feature_entry(layout):
    return {
        "table": layout["table"],
        "max_sequence_length": layout["length"],
        "output_shape": layout["output_shape"],
    }


# ---------------------------------------------------------------- running TensorFlow


def make_layer(tables, features, optimizer=None):
    configs = {
        name: api.TableConfig(
            len(t["values"]),
            len(t["values"][0]),
            combiner=t["combiner"],
            initializer=tf.constant_initializer(t["values"]),
            name=name,
        )
        for name, t in tables.items()
    }
    layer = api.TPUEmbeddingForServing(
        {
            name: api.FeatureConfig(
                configs[f["table"]], f["max_sequence_length"], output_shape=f["output_shape"], name=name
            )
            for name, f in features.items()
        },
        optimizer,
    )
    layer.build()
    return layer


def to_tensors(spec):
    ids = tf.constant(spec["ids"], tf.int64)
    if spec["kind"] == "dense":
        return (tf.squeeze(ids, -1) if ids.shape.rank > 1 else ids), None

    def wrap(values):
        if spec["kind"] == "ragged":
            return tf.RaggedTensor.from_row_splits(values, spec["row_splits"])
        indices = np.array(spec["indices"], np.int64).reshape(-1, len(spec["shape"]))
        return tf.SparseTensor(indices, values, spec["shape"])

    weights = spec["weights"]
    return wrap(ids), None if weights is None else wrap(tf.constant(weights, tf.float32))


def look_up(layer, inputs):
    pairs = {name: to_tensors(spec) for name, spec in inputs.items()}
    return layer({n: p[0] for n, p in pairs.items()}, {n: p[1] for n, p in pairs.items()})


def lookup_source(layouts):
    squeezed = any(x["form"] in ("dense2", "dense3") for x in layouts.values())
    return LOOKUP_SOURCE + (SQUEEZE_NOTE if squeezed else "")


def listed(tensor):
    """Nested lists holding the shortest decimals that round-trip as float32."""
    array = np.asarray(tensor, np.float32)
    assert np.isfinite(array).all()
    return np.reshape([float(str(x)) + 0.0 for x in array.ravel()], array.shape).tolist()


def apply_kernel(opt, state, grad, rows):
    """Update one table from its summed gradient; returns a description of the call."""
    var, lr = state["parameters"], opt.learning_rate
    rows = tf.constant(rows, tf.int64)
    if isinstance(opt, api.SGD):
        tf.raw_ops.ResourceApplyGradientDescent(var=var.handle, alpha=lr, delta=grad)
        return "tf.raw_ops.ResourceApplyGradientDescent"
    if isinstance(opt, api.Adagrad):
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=var.handle,
            accum=state["accumulators"].handle,
            lr=lr,
            grad=tf.gather(grad, rows),
            indices=rows,
        )
        return "tf.raw_ops.ResourceSparseApplyAdagrad"
    if isinstance(opt, api.FTRL):
        tf.raw_ops.ResourceSparseApplyFtrl(
            var=var.handle,
            accum=state["accumulators"].handle,
            linear=state["linears"].handle,
            grad=tf.gather(grad, rows),
            indices=rows,
            lr=lr,
            l1=opt.l1_regularization_strength,
            l2=opt.l2_regularization_strength + opt.beta / (2 * lr),
            lr_power=opt.learning_rate_power,
            multiply_linear_by_lr=opt.multiply_linear_by_learning_rate,
        )
        note = " (beta passed as l2 + beta/(2*lr), per optimization_parameters.proto)"
        return "tf.raw_ops.ResourceSparseApplyFtrl" + (note if opt.beta else "")

    assert isinstance(opt, api.Adam) and not opt.sum_inside_sqrt
    if not opt.lazy_adam:
        rows = tf.range(var.shape[0], dtype=tf.int64)
    whole = [state[k] for k in ("parameters", "momenta", "velocities")]
    part = [tf.Variable(tf.gather(v, rows)) for v in whole]
    tf.raw_ops.ResourceApplyAdam(
        var=part[0].handle,
        m=part[1].handle,
        v=part[2].handle,
        beta1_power=0.0,
        beta2_power=0.0,
        lr=lr,
        beta1=opt.beta_1,
        beta2=opt.beta_2,
        epsilon=opt.epsilon,
        grad=tf.gather(grad, rows),
    )
    for full, updated in zip(whole, part):
        full.scatter_nd_update(rows[:, None], updated)
    return "tf.raw_ops.ResourceApplyAdam (beta powers 0: no bias correction, as on TPU) on " + (
        "the looked-up rows" if opt.lazy_adam else "all rows"
    )


# ---------------------------------------------------------------- lookup cases


def lookup_cases(draw):
    cases = []

    def add(name, tables, layouts):
        features = {n: feature_entry(x) for n, x in layouts.items()}
        inputs = {n: draw.batch(x, range(len(tables[x["table"]]["values"]))) for n, x in layouts.items()}
        out = look_up(make_layer(tables, features), inputs)
        cases.append(
            {
                "name": name,
                "source": lookup_source(layouts),
                "tables": tables,
                "features": features,
                "inputs": inputs,
                "expected": {n: listed(v) for n, v in out.items()},
            }
        )

    def single(form, combiner=None, tag=None, dim=None, batch=None, **options):
        table = draw.table(combiner, dim)
        parts = [
            form,
            table["combiner"],
            options.get("weights"),
            options.get("empty") and "empty_" + options["empty"],
            tag,
        ]
        add(
            "-".join(p for p in parts if p),
            {"t": table},
            {"f": draw.layout(form, "t", batch or draw.int(3, 7), **options)},
        )

    def maybe_weights():
        return draw.pick([None, "weighted"])

    for form in ("ragged", "sparse"):
        for combiner in COMBINERS:
            single(form, combiner)
            single(form, combiner, weights="weighted")
            single(form, combiner, weights=maybe_weights(), empty="all")
        for empty, combiner in zip(("first", "last", "ends"), draw.rng.permutation(COMBINERS)):
            single(form, str(combiner), weights=maybe_weights(), empty=empty)
        single(form, draw.pick(COMBINERS[1:]), weights="some_zero")
        single(form, "sum", weights="signed")
    single("ragged", "mean", weights="signed")
    single("ragged", "sqrtn", weights="signed")
    single("ragged", tag="batch_1", batch=1, weights=maybe_weights())
    single("sparse", tag="dim_1", dim=1, weights=maybe_weights())
    single("sparse_gaps", "mean", empty="middle")
    for form in ("dense1", "dense2", "dense3"):
        single(form)
    single("dense1", tag="dim_1", dim=1)
    for form in ("ragged_seq", "sparse_seq"):
        single(form, tag="truncated", empty="middle")
        single(form, tag="padded", overflow=False, empty=draw.pick(["first", "last"]))
        single(form, empty="all")
    single("sparse_seq_gaps", tag="truncated")
    single("sparse_seq_gaps", tag="padded", overflow=False)
    single("ragged_seq_by_shape", empty="middle")
    for combiner in COMBINERS:
        single("sparse3", combiner, empty=draw.pick(["first", "middle"]))
        single("sparse3", combiner, weights="weighted", empty=draw.pick(["last", "ends"]))
    for form in (
        "sparse4",
        "sparse_shaped",
        "sparse3_shaped",
        "ragged_shaped",
        "ragged_folded",
        "ragged_folded3",
    ):
        single(form, weights=maybe_weights(), empty=draw.pick([None, "first", "last"]))

    for combiner in COMBINERS:
        batch = draw.int(3, 6)
        add(
            f"shared_table-{combiner}",
            {"t": draw.table(combiner)},
            {f"f{i}": random_layout(draw, "t", batch) for i in range(2)},
        )
    for i in range(3):
        batch = draw.int(3, 5)
        dims = draw.rng.choice(np.arange(1, 10), 3, replace=False).tolist()
        tables = {f"t{k}": draw.table(c, d) for k, (c, d) in enumerate(zip(COMBINERS, dims))}
        owners = draw.rng.permutation(["t0", "t1", "t2", draw.pick(list(tables))]).tolist()
        uneven = i == 2  # features of one layer need not share a batch size
        add(
            f"three_tables-{i}" + "-different_batch_sizes" * uneven,
            tables,
            {f"f{k}": random_layout(draw, t, batch + k * uneven) for k, t in enumerate(owners)},
        )
    return cases


BAGS = ("ragged", "sparse", "sparse_gaps", "sparse3", "ragged_folded")
PLAIN = ("dense1", "dense2", "dense3", "ragged_seq", "sparse_seq", "sparse_seq_gaps")


def random_layout(draw, table, batch, forms=BAGS + PLAIN, empty=None, overflow=True):
    form = draw.pick(forms)
    return draw.layout(
        form,
        table,
        batch,
        overflow=overflow,
        weights=draw.pick([None, "weighted"]) if form in BAGS else None,
        empty=empty or draw.pick([None, "first", "last", "middle"]),
    )


# ---------------------------------------------------------------- training cases


def train_case(draw, name, optimizer, scenario):
    """Scenarios:

    single         one bag feature
    shared         two features on one table, with ids in common
    multi          two tables of different dims, three features
    sequence       a sequence feature and a dense one on one table
    row0_unused    empty rows are present, but row 0 and the last row are never looked up
    zero_gradient  in step 2 one of two tables gets an all-zero gradient
    empty_step     step 2 holds no ids at all
    """
    batch = draw.pick([4, 6, 8]) if scenario == "single" else 4
    # Adam and FTRL move a row even on a zero gradient, so truncation is kept away from them.
    overflow = optimizer["type"] in ("SGD", "Adagrad")
    two_tables = scenario in ("multi", "zero_gradient")
    dims = draw.rng.choice(np.arange(1, 6), 2, replace=False).tolist()
    tables = {f"t{k}": draw.table(dim=dims[k], rows=(8, 12)) for k in range(1 + two_tables)}
    plan = {
        "shared": [("t0", BAGS), ("t0", BAGS + PLAIN)],
        "multi": [("t0", BAGS), ("t1", BAGS), ("t0", PLAIN)],
        "sequence": [("t0", PLAIN[3:]), ("t0", PLAIN[:3])],
        "zero_gradient": [("t0", BAGS), ("t1", BAGS)],
    }.get(scenario, [("t0", BAGS)])
    empty = "ends" if scenario == "row0_unused" else None
    layouts = {f"f{k}": random_layout(draw, t, batch, forms, empty, overflow) for k, (t, forms) in enumerate(plan)}
    features = {n: feature_entry(x) for n, x in layouts.items()}

    opt = getattr(api, optimizer["type"])(**{k: v for k, v in optimizer.items() if k != "type"})
    layer = make_layer(tables, features, opt)
    state = {t: layer.variables[t] for t in tables}
    usable = {}
    for t, table in tables.items():  # at least one row of each table is never looked up
        size = len(table["values"])
        skip = {0, size - 1} if scenario == "row0_unused" else {draw.int(1, size - 2)}
        usable[t] = [r for r in range(size) if r not in skip]

    steps = []
    while len(steps) < 3:
        second = len(steps) == 1
        # Step 2 draws from the upper rows only, so some rows skip a step and come back.
        pools = {t: rows[len(rows) // 2 :] if second else rows for t, rows in usable.items()}
        inputs = {
            n: draw.batch(dict(x, empty="all") if second and scenario == "empty_step" else x, pools[x["table"]])
            for n, x in layouts.items()
        }
        zeroed = {"f0"} if second and scenario == "zero_gradient" else set()
        with tf.GradientTape() as tape:
            out = look_up(layer, inputs)
        upstream = {
            n: np.zeros(v.shape).tolist() if n in zeroed else draw.floats(tuple(v.shape)) for n, v in out.items()
        }
        grads = tape.gradient(
            out,
            {t: s["parameters"] for t, s in state.items()},
            output_gradients={n: tf.constant(g, tf.float32) for n, g in upstream.items()},
        )
        # Densifying an IndexedSlices sums its duplicates. The touched rows are taken from the
        # inputs, since the CPU sparse lookup also lists row 0 as a filler for empty rows.
        grads = {t: tf.convert_to_tensor(g) for t, g in grads.items()}

        def ids_in(table, names, inputs=inputs):
            return sorted({int(i) for n in names if layouts[n]["table"] == table for i in np.ravel(inputs[n]["ids"])})

        if optimizer["type"] == "Adam" and any(
            (np.abs(grads[t].numpy()[ids_in(t, set(layouts) - zeroed)]) < 1e-3).any() for t in tables
        ):
            continue  # Adam would blow up the rounding noise in a sum that nearly cancels
        for t in tables:
            rows = ids_in(t, layouts)
            assert not np.delete(grads[t].numpy(), rows, axis=0).any()
            kernel = apply_kernel(opt, state[t], grads[t], rows)
        steps.append({"inputs": inputs, "gradients": upstream})

    return {
        "name": name,
        "source": f"tf.GradientTape over {lookup_source(layouts)}, gradient summed per row, then {kernel}",
        "tables": tables,
        "features": features,
        "optimizer": optimizer,
        "steps": steps,
        "expected": {
            t: {k: listed(s[k]) for k in sorted(s, key=lambda k: k != "parameters")} for t, s in state.items()
        },
    }


def train_cases(draw):
    def uniform(low, high):
        return draw.floats((), low, high)

    def opt(kind, **kwargs):
        return {"type": kind, "learning_rate": uniform(0.05, 0.5), **kwargs}

    def adam(**kwargs):
        return opt("Adam", sum_inside_sqrt=False, **kwargs)

    def adam_tuning():
        return {"beta_1": uniform(0.5, 0.85), "beta_2": uniform(0.7, 0.98), "epsilon": uniform(0.01, 0.2)}

    def penalties():
        return {"l1_regularization_strength": uniform(0.1, 0.5), "l2_regularization_strength": uniform(0.05, 0.5)}

    def anything():
        return draw.pick(["single", "shared", "multi", "sequence"])

    plan = [
        ("defaults", {"type": "SGD"}, anything()),
        *[("", opt("SGD"), s) for s in ("shared", "multi", "sequence")],
        ("defaults", {"type": "Adagrad"}, anything()),
        *[("", opt("Adagrad"), s) for s in ("shared", "sequence")],
        *[
            ("accumulator", opt("Adagrad", initial_accumulator_value=uniform(0.01, 1.0)), s)
            for s in ("multi", "empty_step")
        ],
        ("lazy-defaults", {"type": "Adam", "sum_inside_sqrt": False}, anything()),
        *[("lazy", adam(), s) for s in ("row0_unused", "zero_gradient")],
        *[("lazy-tuned", adam(**adam_tuning()), s) for s in ("shared", "sequence", "empty_step")],
        ("nonlazy", adam(lazy_adam=False), "empty_step"),
        ("nonlazy-tuned", adam(lazy_adam=False, **adam_tuning()), anything()),
        ("defaults", {"type": "FTRL"}, anything()),
        *[("", opt("FTRL"), s) for s in ("row0_unused", "zero_gradient")],
        ("l1_l2", opt("FTRL", **penalties()), "shared"),
        ("beta", opt("FTRL", beta=uniform(0.2, 1.5), **penalties()), anything()),
        (
            "power",
            opt(
                "FTRL",
                learning_rate_power=draw.pick([-0.25, -0.3, -0.75, -1.0]),
                initial_accumulator_value=uniform(0.2, 1.0),
            ),
            anything(),
        ),
        ("power_0", opt("FTRL", learning_rate_power=0.0, **penalties()), anything()),
        (
            "multiply_linear",
            opt("FTRL", multiply_linear_by_learning_rate=True, beta=uniform(0.2, 1.5), **penalties()),
            anything(),
        ),
    ]
    return [
        train_case(draw, "-".join(p for p in (o["type"].lower(), tag, scenario) if p), o, scenario)
        for tag, o, scenario in plan
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", default="golden.json")
    parser.add_argument("--list-left-out", action="store_true")
    args = parser.parse_args()
    if args.list_left_out:
        print(json.dumps(LEFT_OUT, indent=2))
        return
    logging.disable(logging.WARNING)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)

    draw = Draw(args.seed)
    groups = {"lookup": lookup_cases(draw), "train": train_cases(draw)}
    with open(args.out, "w") as f:  # one case per line keeps diffs readable
        f.write('{"tensorflow":' + json.dumps(tf.__version__))
        for key, cases in groups.items():
            assert len({c["name"] for c in cases}) == len(cases)
            lines = ",\n".join(json.dumps(c, separators=(",", ":")) for c in cases)
            f.write(f',\n"{key}":[\n{lines}\n]')
        f.write("}\n")
    print(args.out, {key: len(cases) for key, cases in groups.items()})


if __name__ == "__main__":
    main()
