"""TensorFlow's order of calls: enqueue, dequeue, apply_gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import CHANGE
from torch_tpu_embed._inputs.batch import Batch
from torch_tpu_embed._tables.collection import TableCollection
from torch_tpu_embed._tables.step import Step

MAX_QUEUE = 256


def enqueue(collection: TableCollection, batch: Batch, tensors: Sequence[Tensor], training: bool) -> None:
    enqueued = collection.lookups.enqueued
    if len(enqueued) >= MAX_QUEUE and not collection.inputs.unpack(batch).error:
        raise RuntimeError(f"The queue holds {MAX_QUEUE} batches, which is the limit. Call dequeue().")
    admitting = collection.admitting(tensors) if training else ()
    _, accepted = collection.locked(lambda: collection.accept(batch, tensors, training, admitting), admitting)
    enqueued.append((accepted, training))


def dequeue(collection: TableCollection, tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return collection.locked(lambda: _dequeue(collection, tensors))


def _dequeue(collection: TableCollection, tensors: Sequence[Tensor]) -> list[Tensor | None]:
    lookups = collection.lookups
    if not lookups.enqueued:
        raise RuntimeError("dequeue was called with nothing enqueued. Call enqueue() first.")
    accepted, training = lookups.enqueued[0]
    if training and len(lookups.dequeued) >= MAX_QUEUE:
        raise RuntimeError(
            f"{MAX_QUEUE} training batches have had no gradients, which is the limit. Call "
            "apply_gradients() after each, or enqueue with training=False."
        )
    if any(claim.predates_reset or claim.has_lost_rows() for one in accepted for claim in one.claims.values()):
        lookups.enqueued.popleft()
        raise RuntimeError(
            "The vocabularies were emptied after this batch was enqueued, or its rows have gone to other keys, so it "
            "is dropped. Repeat it."
        )
    lookups.agree_before("dequeuing a batch of")
    outputs, records = lookups.run(collection.stacks(tensors), accepted)
    lookups.enqueued.popleft()
    if training:
        lookups.dequeued.append((records, [None if output is None else tuple(output.shape) for output in outputs]))
    return [None if output is None else output.detach().requires_grad_(training) for output in outputs]


@CHANGE.method(lambda collection: [collection.lock])
def apply_gradients(collection: TableCollection, gradients: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    dequeued, features = collection.lookups.dequeued, collection.inputs.features
    _check_arguments(collection, gradients, tensors)
    if not dequeued:
        raise RuntimeError("apply_gradients has no batch to answer. Call enqueue(training=True) and dequeue() first.")
    all_records, shapes = dequeued[0]
    records = [record for record in all_records if record.stack.plan.formula]
    if [record.stack for record in records] != collection.table_set.stacks:
        dequeued.popleft()
        raise RuntimeError("The tables were moved after this batch was dequeued, so it is dropped. Repeat it.")
    _check_tensors(collection, gradients, shapes)
    collection.refuse_freed(gradients)
    if any(claim.has_lost_rows() for record in records for claim in record.claims.values()):
        dequeued.popleft()
        raise RuntimeError("Rows of this batch have gone to other keys since its lookup, so it is dropped. Repeat it.")
    if collection.has_gradients():
        raise RuntimeError(
            "apply_gradients was called while row gradients from backward() are pending. Call the "
            "EmbeddingOptimizer's step() or zero_grad() first."
        )
    if missing := [one.subject for one, given, shape in zip(features, gradients, shapes) if given is None and shape]:
        warn(f"No gradient for {', '.join(missing)}; stepping with zeros.")
    collection.lookups.agree_before("applying gradients to")
    try:
        for record, own in zip(records, collection.gradients):
            trainable = frozenset(m for m in record.members if own.handles[m].parameter.requires_grad)
            if trainable:
                own.add(record.contribution(gradients, trainable))
        step = Step([collection])
        dequeued.popleft()  # A refused step has left the batch to answer. An interrupted one must not.
        step.apply()
    finally:
        for own in collection.gradients:
            own.clear()


def _check_arguments(collection: TableCollection, gradients: Sequence[Any], tensors: Sequence[Tensor]) -> None:
    for feature, gradient in zip(collection.inputs.features, gradients):
        if not isinstance(gradient, Tensor | None):
            raise ValueError(
                f"{feature.subject}: found non-tensor type {type(gradient)} as its gradient. "
                "Pass a tensor, or None for zeros."
            )
    for table, tensor in zip(collection.tables, tensors):
        if table.name not in collection.stored_tables and tensor.requires_grad:
            raise ValueError(
                f"apply_gradients needs an update rule, but table {table.name!r} has none. Pass an "
                "optimizer, such as torch_tpu_embed.SGD(0.1), to the module or to its TableConfig."
            )


def _check_tensors(collection: TableCollection, gradients: Sequence[Tensor | None], shapes: Sequence[Any]) -> None:
    device = collection.device
    for feature, gradient, shape in zip(collection.inputs.features, gradients, shapes):
        if gradient is None:
            continue
        if shape is None:
            raise ValueError(f"{feature.subject} was given as None in this batch, so its gradient must be None too.")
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
