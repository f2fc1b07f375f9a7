"""TensorFlow's order of calls: enqueue, dequeue, apply_gradients."""

import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tpu_embed._engine.engine import Admitted, Engine, Lookup
from torch_tpu_embed._engine.update import Step
from torch_tpu_embed._inputs.batch import Batch

MAX_QUEUE = 256


class Queue:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: deque[tuple[Admitted, bool]] = deque()
        self._unanswered: deque[tuple[list[Lookup], list[tuple[int, ...]]]] = deque()

    def __reduce__(self) -> Any:
        """A copy starts empty."""
        return Queue, (self._engine,)

    def enqueue(self, batch: Batch, parameters: Sequence[Tensor], training: bool) -> None:
        if len(self._waiting) >= MAX_QUEUE and not self._engine.prepare._error_in(batch):
            raise RuntimeError(f"The queue holds {MAX_QUEUE} batches, which is the limit. Call dequeue().")
        self._waiting.append((self._engine.admit(batch, parameters, training), training))

    def dequeue(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        if not self._waiting:
            raise RuntimeError("dequeue was called with nothing enqueued. Call enqueue() first.")
        admitted, training = self._waiting[0]
        if training and len(self._unanswered) >= MAX_QUEUE:
            raise RuntimeError(
                f"{MAX_QUEUE} training batches have had no gradients, which is the limit. Call "
                "apply_gradients() after each, or enqueue with training=False."
            )
        outputs, lookups = self._engine.run(admitted, parameters)
        self._waiting.popleft()
        if training:
            self._unanswered.append((lookups, [tuple(output.shape) for output in outputs]))
        return [output.detach().requires_grad_(training) for output in outputs]

    def apply_gradients(self, gradients: Sequence[Any], parameters: Sequence[Tensor]) -> None:
        engine = self._engine
        for feature, gradient in zip(engine.features, gradients):
            if not isinstance(gradient, Tensor | None):
                raise ValueError(
                    f"{feature.subject}: found non-tensor type {type(gradient)} as its gradient. "
                    "Pass a tensor, or None for zeros."
                )
        for handle, parameter in zip(engine.handles, parameters):
            if not handle.rule and parameter.requires_grad:
                raise ValueError(
                    f"apply_gradients needs an update rule, but table {handle.name!r} has none. Pass an "
                    "optimizer, such as torch_tpu_embed.SGD(0.1), to the module or to its TableConfig."
                )
        if not self._unanswered:
            raise RuntimeError(
                "apply_gradients has no batch to answer. Call enqueue(training=True) and dequeue() first."
            )
        lookups, shapes = self._unanswered[0]
        if any(lookups[number].backend is not backend for number, backend in engine.backends.items()):
            self._unanswered.popleft()
            raise RuntimeError("The tables were moved after this batch was dequeued, so it is dropped. Repeat it.")
        self._check_tensors(gradients, shapes)
        if any(pending.members() for pending in engine.pending):
            raise RuntimeError(
                "apply_gradients was called while row gradients from backward() are pending. Call the "
                "EmbeddingOptimizer's step() or zero_grad() first."
            )
        if missing := [f.subject for f, gradient in zip(engine.features, gradients) if gradient is None]:
            warnings.warn(f"No gradient for {', '.join(missing)}; stepping with zeros.", stacklevel=3)
        step = Step()
        step.add_lookups(engine, lookups, gradients)
        step.apply()
        self._unanswered.popleft()

    def _check_tensors(self, gradients: Sequence[Tensor | None], shapes: Sequence[tuple[int, ...]]) -> None:
        device = self._engine.placement.device
        for feature, gradient, shape in zip(self._engine.features, gradients, shapes):
            if gradient is None:
                continue
            if tuple(gradient.shape) != shape:
                raise ValueError(
                    f"{feature.subject}: Found gradient of shape {list(gradient.shape)}, "
                    f"but its activation has shape {list(shape)}."
                )
            if gradient.device != device or gradient.is_sparse or not gradient.is_floating_point():
                raise ValueError(
                    f"{feature.subject}: the gradient must be dense, floating point and on {device}, like its "
                    f"activation. Received {gradient.layout} {gradient.dtype} on {gradient.device}."
                )
