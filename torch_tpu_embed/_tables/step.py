"""One merged update of every table that has gradients, and the clipping that may come before it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import warn
from torch_tpu_embed._core.table_set import Rates
from torch_tpu_embed._tables.collection import TableCollection
from torch_tpu_embed._tables.tables import StoredTable
from torch_tpu_embed._tensors import dtensors


def _drop_unapplied(collections: Sequence[TableCollection]) -> None:
    """Leaves only the gradients that a step applies."""
    for collection in collections:
        for gradients in collection.gradients:
            gradients.drop_zeroed_and_frozen()


class Step:
    """Validates all updates before `apply` changes any table. Make it and apply it inside one `CHANGE`."""

    def __init__(self, collections: Sequence[TableCollection]) -> None:
        _drop_unapplied(collections)
        self._called: dict[int, float] = {}
        self._table_rates: list[tuple[StoredTable, float]] = []
        self._updates = [(collection, self._check(collection)) for collection in collections]

    def _check(self, collection: TableCollection) -> dict[int, Rates]:
        """The rates of each of the collection's stacks that has gradients."""
        table_set = collection.table_set
        if table_set.update_was_cut_short:
            table_set.update_was_cut_short = False
            warn(
                f"The last update of {_checks.show(list(collection.stored_tables))} was interrupted, so only some of "
                "its rows may have stepped. The gradients that it had begun to apply are dropped, so that no row "
                "steps twice."
            )
        rates_by_stack = {}
        for number, gradients in enumerate(collection.gradients):
            if members := sorted(gradients.ledger.members):
                tables = {member: collection.stored_tables[gradients.handles[member].table_name] for member in members}
                rates_by_stack[number] = self._rates(tables, len(gradients.handles))
                table_set.check_update(number, rates_by_stack[number].learning)
        return rates_by_stack

    def _rates(self, tables: dict[int, StoredTable], count: int) -> Rates:
        """`tables` are those that step, by member, in a stack of `count`."""
        learning, decay = {}, {}
        for member, table in tables.items():
            if table.is_unshared_copy:
                raise RuntimeError(
                    f"Table {table.name!r} has a Vocabulary, so this process got a copy of it, but shares the model's "
                    "other weights with its parent, which would miss this step. To train a model of its own, call "
                    "copy.deepcopy(model) first. To train the parent's, use keys=Hashed(), or a process_group."
                )
            rate = table.rate.for_step(self._called)
            table.formula.check_rate(rate)
            self._table_rates.append((table, rate))
            learning[member] = table.rate.corrected(rate)
            if (share := table.rate.decay(rate)) is not None:
                decay[member] = share
        # A table that does not step takes another's rate, so that it causes no second pass.
        other = next(iter(learning.values()))
        return Rates(_by_member(learning, other, count), _by_member(decay, 0.0, count) if decay else None)

    def apply(self) -> None:
        try:
            for collection, rates_by_stack in self._updates:
                collection.table_set.update(rates_by_stack)
                for gradients in collection.gradients:
                    gradients.clear()
                collection.lookups.device_checks.note_step()
        finally:  # After an interruption, a table that still has its gradients has not stepped.
            for table, rate in self._table_rates:
                if table.member not in table.gradients.ledger.members:
                    table.rate.note_step(rate)


def _by_member(values: dict[int, float], default: float, count: int) -> np.ndarray:
    return np.array([values.get(member, default) for member in range(count)], np.float32)


def clip_gradients(collections: Sequence[TableCollection], dense: Sequence[Tensor], max_norm: float) -> Tensor:
    """Scales the row gradients and the `dense` ones to a joint norm of at most `max_norm`, and returns the old one.

    Call it under the collections' locks.
    """
    _drop_unapplied(collections)
    merges, squares = [], dtensors.reduced([_squared_norm(gradient) for gradient in dense])
    for collection in collections:
        if collection.has_gradients():
            collection.lookups.agree_before("clipping the gradients of")
        for stack, gradients in zip(collection.table_set.stacks, collection.gradients):
            if gradients.ledger.members:
                with stack.runtime.tracing():
                    merged = gradients.merged(stack)
                    squares.append(stack.squared_norm(merged))
                merges.append((stack, gradients.ledger, merged))
    if not squares:
        return torch.tensor(0.0, dtype=torch.float32)
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for stack, ledger, merged in merges:
        ledger.replace([stack.scaled(gradient, factor) for gradient in merged])
    for gradient in dense:
        dtensors.local_part(gradient).mul_(factor.to(gradient.device))
    return norm


def _squared_norm(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return values.abs().float().square().sum()
