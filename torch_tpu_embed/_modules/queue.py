"""TensorFlow's order of calls: enqueue, dequeue, apply_gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.locking import CHANGE
from torch_tpu_embed._core.lookups import Record
from torch_tpu_embed._core.table_gradient import TableGradient, Term
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._inputs.batch import Batch
from torch_tpu_embed._tables.collection import TableCollection, TableRef
from torch_tpu_embed._tables.lookup import Lookup, refuse_freed_gradients
from torch_tpu_embed._tables.step import Gradients, RuleStep, begin_step

MAX_QUEUE = 256


def enqueue(lookup: Lookup, batch: Batch, training: bool) -> None:
    collection = lookup.collection
    enqueued = collection.lookups.enqueued
    if len(enqueued) >= MAX_QUEUE and not collection.inputs.unpack(batch).error:
        raise RuntimeError(f"The queue holds {MAX_QUEUE} batches, which is the limit. Call dequeue().")
    admitting = lookup.admitting() if training else ()
    _, accepted = collection.locked(lambda: lookup.accept(batch, training, admitting), writes_rows=bool(admitting))
    enqueued.append((accepted, training))


def dequeue(lookup: Lookup) -> list[Tensor | None]:
    return lookup.collection.locked(lambda: _dequeue(lookup))


def _dequeue(lookup: Lookup) -> list[Tensor | None]:
    lookups = lookup.lookups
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
    outputs, records = lookups.run(lookup.readable_stacks(), accepted)
    lookups.enqueued.popleft()
    if training:
        lookups.dequeued.append((records, [None if output is None else tuple(output.shape) for output in outputs]))
    return [None if output is None else output.detach().requires_grad_(training) for output in outputs]


@CHANGE.method(lambda lookup: [lookup.collection.lock])
def apply_gradients(lookup: Lookup, gradients: Sequence[Any]) -> None:
    collection, tensors = lookup.collection, list(lookup.weights.values())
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
    refuse_freed_gradients(collection.lookups, gradients)
    if any(claim.has_lost_rows() for record in records for claim in record.claims.values()):
        dequeued.popleft()
        raise RuntimeError("Rows of this batch have gone to other keys since its lookup, so it is dropped. Repeat it.")
    if any(table.has_gradient for table in collection.stored_tables.values()):
        raise RuntimeError(
            "apply_gradients was called while row gradients from backward() are pending. Call the "
            "EmbeddingOptimizer's step() or zero_grad() first."
        )
    if missing := [one.subject for one, given, shape in zip(features, gradients, shapes) if given is None and shape]:
        warn(f"No gradient for {', '.join(missing)}; stepping with zeros.")
    collection.lookups.agree_before("applying gradients to")
    begin_step(collection.stored_tables.values())
    step = RuleStep(_by_table(collection, records, gradients))
    dequeued.popleft()  # A refused step has left the batch to answer. An interrupted one must not.
    step.apply()
    step.finish([collection])


def _by_table(collection: TableCollection, records: Sequence[Record], gradients: Sequence[Any]) -> Gradients:
    by_table: Gradients = {}
    for record in records:
        tables = {
            member: TableRef(collection, record.stack.plan.tables[member]).stored_table for member in record.members
        }
        if trainable := frozenset(member for member, table in tables.items() if table.parameter.requires_grad):
            terms = (Term(record.contribution(gradients, trainable)),)
            by_table |= {tables[member]: TableGradient(TableRows(record.stack, member), terms) for member in trainable}
    return by_table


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
