"""`load`: match the model, verify every file, and only then change anything."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _checks
from torch_tpu_embed._callers import warn
from torch_tpu_embed._checkpoint import casts, dense, vocabularies
from torch_tpu_embed._checkpoint.chunks import ChunkReader
from torch_tpu_embed._checkpoint.commits import read_committed
from torch_tpu_embed._checkpoint.folder import Folder, Path
from torch_tpu_embed._checkpoint.manifest import Manifest
from torch_tpu_embed._checkpoint.matching import Targets, match_exactly
from torch_tpu_embed._checkpoint.participants import open_in_turn, progress_bar, ranks_of, require_same
from torch_tpu_embed._checkpoint.state import ModelState
from torch_tpu_embed._checkpoint.value_reader import ValueReader
from torch_tpu_embed._core.locking import LOAD
from torch_tpu_embed._core.vocabulary.state import Reload
from torch_tpu_embed._exchange.ranks import Ranks
from torch_tpu_embed._modules.named_tables import warn_of_other_readers
from torch_tpu_embed._modules.table_module import locks_of, table_ref
from torch_tpu_embed._optim.sparse_state import link_after_load
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import sync_devices_of
from torch_tpu_embed._tables.key_state import refuse_load_in_mid_step
from torch_tpu_embed._tables.storage import borrow_rule
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.table import Table
from torch_tpu_embed._torch_compat import never_compiled, tree_map

Match = Callable[[ModelState, Manifest], Targets]


@never_compiled
def load(model: nn.Module, path: Path) -> Any:
    """Loads what `save` wrote, on any devices and backend, and returns its `extra` with tensors on the CPU.

    Everything is checked before anything changes. If an error or Ctrl-C cuts the load short after that, the tables
    raise until another load succeeds. Under `torch.distributed` every rank must call.

    Args:
        model: A module with the keys and shapes of the one that was saved. It is filled in place. A table with
            a `Vocabulary` may have another capacity.
        path: The checkpoint's folder, or its fsspec URL.

    Raises:
        FileNotFoundError: `path` holds no checkpoint.
        ValueError: The checkpoint is damaged, is of a later format, or does not fit the model.

    Example:
        >>> te.save(te.Embedding(1000, 16, optimizer=te.Adagrad(0.1)), "run", extra={"step": 100})
        >>> te.load(te.Embedding(1000, 16, optimizer=te.Adagrad(0.1)), "run")
        {'step': 100}
    """
    return fill_model(model, path, match_exactly)[1]


def fill_model(model: nn.Module, path: Path, match: Match) -> tuple[Targets, Any]:
    """Loads what `match` pairs up. It returns that, and the checkpoint's `extra` unless the start is warm."""
    locks = locks_of(model)

    def fill() -> tuple[Targets, Any]:
        ranks = ranks_of(model)
        folder = open_in_turn(path, ranks)  # before the tables' locks, as in a save
        return LOAD.run_reserved(locks, _fill_from, model, folder, ranks, match)

    return LOAD.reserve(locks, fill)


def _fill_from(model: nn.Module, folder: Folder, ranks: Ranks, match: Match) -> tuple[Targets, Any]:
    with ranks.together():
        state = ModelState(model)
        saved = read_committed(folder)
        try:
            targets = match(state, saved)
        except ValueError as error:
            raise ValueError(f"The checkpoint in {folder.describe()} does not fit the model: {error}") from None
        _refuse_gradients(state)
    require_same(
        ranks,
        saved.folder,
        "checkpoints",
        "Every rank must pass the same. If another process saved meanwhile, load again.",
    )
    with progress_bar(ranks, "Loading", 0) as bar:
        reader = ChunkReader(folder, saved, bar.update)
        loader, values = _Loader(targets, reader), ValueReader(folder, saved, reader)
        other_nodes = {key: targets.saved.model[key] for key in state.others if key in targets.saved.model}
        extra_node = None if targets.is_warm else saved.extra
        rates = {} if targets.is_warm else targets.sources
        with ranks.together():
            reads = loader.reads() + values.reads([extra_node, *other_nodes.values()])
            files = _files_to_verify(reader, saved, reads, ranks)
            bar.total = sum(saved.files[name].bytes for name in files)
            to_check = [(cast, rows) for cast in targets.casts for number, rows in reads if number == cast.number]
            reads += [(cast.number, rows) for cast, rows in to_check]
            bar.total += sum(len(rows) * saved.arrays[number].row_bytes for number, rows in reads)
            for name in files:
                reader.verify(name)
            for cast, rows in to_check:
                casts.check(cast, saved.arrays[cast.number], rows, reader)
            extra = values.decode(extra_node)
            others = {key: values.decode(node) for key, node in other_nodes.items()}
            groups = {table: values.decode_group(source.group) for table, source in rates.items()}
            loader.plan_reloads()
            _rehearse(state, others)
            _warn(state, targets)
        filled = [table_ref(module).table for key, module in state.modules.items() if key in targets.saved.model]
        filled += [table for table in targets.tables if table not in filled]
        with ranks.together():
            _make_room_for_slots(state, targets)
            for one in filled:
                one.begin_load(one.shapes())
            try:
                loader.fill()
            except Exception as error:
                raise RuntimeError(f"The model is partly loaded, so load it again. {error}") from error
            for table, group in groups.items():
                table.rate.restore(group, was_callable=targets.sources[table].rate_is_callable)
            for table in targets.tables:
                table.rate.restore_steps(targets.sources[table].steps if table in targets.sources else None)
                table.has_unclaimed_slots = table.is_sparse and len(targets.tables[table]) > 1
                table.copies.note_load(table.shapes())
                table.note_write()
                table.lookups.unconfirmed_loads.discard(table.name)
            state.load_others(others)
            sync_devices_of(state.tensors.values())  # Otherwise the next step's graph would be a new one.
    for one in filled:
        one.end_load(one.shapes())
    link_after_load(targets.tables)
    return targets, extra


def _make_room_for_slots(state: ModelState, targets: Targets) -> None:
    """Lays each sparse table out for the saved slots. An optimizer that has the same ones keeps seeing them."""
    for ref in dict.fromkeys(state.refs.values()):
        table = ref.stored_table
        if table in targets.borrowed and table.rows.fields.keys() != targets.tables[table].keys():
            borrow_rule(ref, targets.borrowed[table])


def _files_to_verify(reader: ChunkReader, saved: Manifest, reads: list[tuple[int, range]], ranks: Ranks) -> list[str]:
    """Those that this rank will read, and a share of all, so that none goes unchecked."""
    own = {name for number, rows in reads for name in reader.files_of(number, rows)}
    return sorted(own.union(list(saved.files)[ranks.rank :: ranks.size]))


def _warn(state: ModelState, targets: Targets) -> None:
    for key, module in state.modules.items():
        warn_of_other_readers(module, targets.saved.features.get(key))
    if not targets.is_warm and (fresh := [key for key, table in state.tables.items() if targets.lacks_slots(table)]):
        warn(f"Tables {_checks.show(fresh)} were saved with no rule, so their slots start afresh.")
    for table, source in targets.sources.items():
        table.rate.warn_if_uncounted(source.steps)


def _refuse_gradients(state: ModelState) -> None:
    for key, table in state.tables.items():
        if table.has_gradient and not table.is_sparse:
            raise RuntimeError(
                f"The tables of {key!r} have gradients, which belong to the weights that a load would replace. "
                "Call step() or zero_grad() first."
            )
    for ref in map(table_ref, state.modules.values()):
        if ref.table.key_map:
            refuse_load_in_mid_step(ref)


def _rehearse(state: ModelState, others: dict[str, Any]) -> None:
    """Lets the model refuse its extra state while nothing else has changed."""
    if others:
        before = tree_map(_snapshot, state.others)
        try:
            state.load_others(copy.deepcopy(others))
        finally:
            state.load_others(before)


def _snapshot(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


class _Loader:
    """Streams the tables and the dense tensors."""

    def __init__(self, targets: Targets, reader: ChunkReader) -> None:
        self._saved, self._targets, self.reader = targets.saved, targets, reader
        self._reloads: dict[Table, Reload] = {}

    def reads(self) -> list[tuple[int, range]]:
        """The arrays that it needs, each with its rows. A sharded table takes only its own."""
        saved, targets = self._saved, self._targets
        reads = [
            (number, table.rows.own_ids(0, saved.arrays[number].rows))
            for table, numbers in targets.tables.items()
            for number in numbers.values()
            if table not in targets.vocabularies
        ]
        for table, (source, weight) in targets.vocabularies.items():
            assert table.key_map is not None
            fields = targets.tables[table].values() if isinstance(table, StoredTable) else [weight]
            rows = vocabularies.rows_to_read(table.key_map, source, saved)
            reads += [(number, rows) for number in (*fields, source.keys, source.last_seen)]
            reads.append((source.waiting, range(saved.arrays[source.waiting].rows)))
        return reads + [(number, range(saved.arrays[number].rows)) for _, number in targets.tensors]

    def plan_reloads(self) -> None:
        for table, (source, _) in self._targets.vocabularies.items():
            assert table.key_map is not None
            self._reloads[table] = vocabularies.plan_reload(table.key_map, source, self._saved, self.reader)
            self._reloads[table].warn()

    def fill(self) -> None:
        for keyed, reload in self._reloads.items():
            reload.apply()
            if not isinstance(keyed, StoredTable):
                _, number = self._targets.vocabularies[keyed]
                array = dataclasses.replace(self._saved.arrays[number], shape=list(keyed.shape))
                dense.write(keyed.parameter, array, functools.partial(self._read, keyed, number))
        for table, numbers in self._targets.tables.items():
            self._fill_table(table, numbers)
        for tensor, number in self._targets.tensors:
            dense.write(tensor, self._saved.arrays[number], functools.partial(self.reader.read, number))

    def _read(self, table: Table, number: int, rows: range, free: float = 0) -> Tensor:
        if table in self._reloads:
            return vocabularies.read_moved(self._reloads[table], self._saved, self.reader, number, rows, free)
        return self.reader.read(number, rows)

    def _fill_table(self, table: StoredTable, numbers: dict[str, int]) -> None:
        """Rows beyond the saved ones keep their values in the fields that load. Other slots start afresh."""
        rows = table.rows
        saved_rows = rows.size if table in self._reloads else self._saved.arrays[numbers[WEIGHT]].rows
        for start, stop in rows.blocks():
            fresh = rows.initial_slots(len(rows.own_ids(start, stop)))
            fields = {name: values for name, values in fresh.items() if name not in numbers}
            if start < saved_rows:
                ids = rows.own_ids(start, min(stop, saved_rows))
                for name, number in numbers.items():
                    fields[name] = self._read(table, number, ids, rows.fields[name].initial)
                if saved_rows < stop:
                    for name, own in rows.read_own(start, stop, list(numbers)).items():
                        fields[name] = torch.cat([fields[name].to(own.dtype), own[len(ids) :]])
            rows.write_own(start, fields)
