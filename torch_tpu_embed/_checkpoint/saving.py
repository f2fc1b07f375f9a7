"""`save`: new files first, then the manifest in one step, and only then the removal of the old files."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torch_tpu_embed._checkpoint import dense, manifest, values, vocabularies
from torch_tpu_embed._checkpoint.chunks import ChunkWriter
from torch_tpu_embed._checkpoint.commits import commit, remove_older, sweep
from torch_tpu_embed._checkpoint.folder import Folder, Path
from torch_tpu_embed._checkpoint.manifest import (
    Array,
    Chunk,
    File,
    Manifest,
    SavedHashed,
    SavedKeys,
    SavedTable,
    dtype_name,
)
from torch_tpu_embed._checkpoint.participants import open_in_turn, progress_bar, ranks_of, require_same
from torch_tpu_embed._checkpoint.state import ModelState
from torch_tpu_embed._config import Hashed
from torch_tpu_embed._core.locking import COPY, SAVE, WRITE, TableLock, allowing
from torch_tpu_embed._exchange.ranks import Ranks
from torch_tpu_embed._modules.table_module import locks_of
from torch_tpu_embed._optim.sparse_state import link_before_save
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import host_count, sync_devices_of
from torch_tpu_embed._tables.stored_table import StoredTable
from torch_tpu_embed._tables.table import Table
from torch_tpu_embed._tables.weight import stored_tables_in
from torch_tpu_embed._tensors.dtensors import is_dtensor
from torch_tpu_embed._torch_compat import never_compiled


@never_compiled
def save(model: nn.Module, path: Path, extra: Any = None) -> None:
    """Saves a whole model, with its tables' slots and rates, a block at a time.

    The checkpoint that is already at `path` stays whole until the new one is, and other files there are left
    alone. Under `torch.distributed` every rank must call: each writes its own rows, and rank 0 the rest.

    The checkpoint is of one moment: a step on another thread waits until the tables are written. In a signal handler
    that has interrupted a step or a save, it raises and writes nothing.

    Args:
        model: Any module. A DDP or `torch.compile` wrapper leaves no trace in the checkpoint.
        path: A folder, new or existing, or its fsspec URL.
        extra: What `load` will return, such as the state dicts of the dense optimizer and of a scheduler:
            nested dicts, lists, tuples, tensors, strings, numbers and None.

    Example:
        >>> model = te.Embedding(1000, 16, optimizer=te.Adagrad(0.1))
        >>> te.save(model, "run", extra={"step": 100})
    """
    locks = locks_of(model)
    SAVE.reserve(locks, _save, model, locks, path, extra)


def _save(model: nn.Module, locks: list[TableLock], path: Path, extra: Any) -> None:
    ranks = ranks_of(model)
    folder = open_in_turn(path, ranks)
    with ranks.together():  # If tables are partly loaded on one rank, all raise.
        COPY.run_reserved([lock for lock in locks if lock.partly_loaded], lambda: None)
        allowing([WRITE], link_before_save, {ref.stored_table for ref in stored_tables_in(model)})
    contents, data_folder, written = COPY.run_reserved(locks, _write_data, model, extra, folder, ranks)
    with _sweeping_after_errors(folder, ranks), ranks.together():
        is_live = ranks.rank == 0 and commit(folder, contents.manifest(data_folder, written))
    if is_live:  # No rank and no step waits for this.
        remove_older(folder, data_folder)


def _write_data(model: nn.Module, extra: Any, folder: Folder, ranks: Ranks) -> tuple["_Contents", str, list[Any]]:
    """Fills a new data folder. It returns what that holds, its name, and what each rank has written."""
    for ref in stored_tables_in(model):
        ref.stored_table.land_writes()
    with ranks.together():
        contents = _Contents(ModelState(model), extra)
    require_same(ranks, contents.table_layout, "tables")
    require_same(ranks, contents.sharded_layout(), "sharded tensors in the model or in extra")
    data_folder = manifest.data_folder(ranks.gather(manifest.new_token())[0])
    with _sweeping_after_errors(folder, ranks):
        with ranks.together():
            if ranks.rank == 0:
                sweep(folder)  # the leftovers of a killed save may hold the space that this one needs
        with ranks.together():
            folder.create(data_folder)
        return contents, data_folder, ranks.gather(_write(contents, folder, data_folder, ranks))


@contextlib.contextmanager
def _sweeping_after_errors(folder: Folder, ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except Exception:
        if ranks.rank == 0:
            with contextlib.suppress(Exception):
                sweep(folder)
        raise


class _Contents:
    """What a save will write. Making it refuses whatever cannot be saved."""

    def __init__(self, state: ModelState, extra: Any) -> None:
        self.arrays: list[Array] = []
        self.tensors: dict[int, Tensor] = {}  # by the number of their array
        self._numbers: dict[int, int] = {}  # by the identity of their tensor
        # Sharded arrays come first, so that they have the same numbers on every rank.
        self.fields = {table: self._add_fields(table) for table in dict.fromkeys(state.tables.values())}
        key_maps = dict.fromkeys(table.key_map for table in state.keyed.values() if table.key_map)
        self.vocabularies = {key_map: vocabularies.add_arrays(key_map, self.arrays) for key_map in key_maps}
        self._keys = {key: self._describe_keys(table) for key, table in state.keyed.items()}
        self.table_layout = [list(state.tables), [[array.dtype, array.shape] for array in self.arrays]]
        # A sparse table whose optimizer keeps no slots is saved as any other weight is.
        with_rules = {
            table: numbers for table, numbers in self.fields.items() if not table.is_sparse or len(numbers) > 1
        }
        self._tables = [self._describe(table, numbers) for table, numbers in with_rules.items()]
        self._model = {key: {"tensor": self.fields[table][WEIGHT]} for key, table in state.tables.items()}
        for key, value in (state.tensors | state.others).items():
            self._model[key] = values.encode(value, f"The model's {key!r}", self._add_tensor)
        self._extra = values.encode(extra, "extra", self._add_tensor)
        self._readers = state.readers()
        sync_devices_of(self.tensors.values())

    def sharded_layout(self) -> list[tuple[str, list[int]]]:
        """The DTensors, which all ranks gather one after another."""
        arrays = [self.arrays[number] for number, tensor in self.tensors.items() if is_dtensor(tensor)]
        return [(array.dtype, array.shape) for array in arrays]

    def _add_fields(self, table: StoredTable) -> dict[str, int]:
        exchange, numbers = table.rows.stack.exchange, {}
        writers = host_count() if exchange.parts > 1 else exchange.shards
        for name, shape in table.shapes().items():
            numbers[name] = len(self.arrays)
            self.arrays.append(Array(dtype_name(table.rows.fields[name].dtype), list(shape), writers))
        return numbers

    def _add_tensor(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.arrays)
            self.tensors[len(self.arrays)] = tensor
            self.arrays.append(Array(dtype_name(tensor.dtype), list(tensor.shape)))
        return self._numbers[id(tensor)]

    def _describe(self, table: StoredTable, numbers: dict[str, int]) -> SavedTable:
        return SavedTable(
            weight=numbers[WEIGHT],
            rule=table.formula.name,
            slots={name: number for name, number in numbers.items() if name != WEIGHT},
            group=values.encode(table.rate.saved(), f"The group of table {table.name!r}", self._add_tensor),
            rate_is_callable=table.rate.is_callable,
            steps=table.rate.steps,
        )

    def _describe_keys(self, table: Table) -> SavedKeys:
        if table.key_map:
            return self.vocabularies[table.key_map]
        assert isinstance(table.config.keys, Hashed)
        return SavedHashed(table.config.keys.seed)

    def manifest(self, data_folder: str, written: list[Any]) -> Manifest:
        """`written` has the files and the chunks of each rank."""
        files = {}
        for own_files, own_chunks in written:
            files.update({name: File(*file) for name, file in own_files.items()})
            for number, chunk in own_chunks:
                self.arrays[number].chunks.append(Chunk(*chunk))
        return Manifest(
            data_folder, files, self.arrays, self._tables, self._model, self._extra, self._readers, self._keys
        )


def _write(contents: _Contents, folder: Folder, data_folder: str, ranks: Ranks) -> tuple[Any, Any]:
    """Writes this rank's files. Ranks keep in step, so that a failure stops all of them at the same block."""
    total = sum(array.rows * array.row_bytes // array.stride for array in contents.arrays)
    with progress_bar(ranks, "Saving", total) as bar:
        writer = ChunkWriter(folder, data_folder, ranks.rank, bar.update)
        for table, numbers in contents.fields.items():
            _write_table(table, numbers, contents.arrays[numbers[WEIGHT]].stride, writer, ranks)
        for key_map, saved in contents.vocabularies.items():
            vocabularies.write_keys(key_map, saved, contents.arrays, writer, ranks)
        _write_tensors(contents, writer, ranks)
        with ranks.together():
            writer.flush()
    return writer.files, writer.chunks


def _write_table(table: StoredTable, numbers: dict[str, int], writers: int, writer: ChunkWriter, ranks: Ranks) -> None:
    for start, stop in table.rows.blocks():
        with ranks.together():
            if writers == 1 and ranks.rank > 0 and host_count() == 1:
                continue
            ids = table.rows.own_ids(start, stop)
            # The hosts of a mesh all see every row, and share them out.
            share = slice(ranks.rank, None, writers) if ids.step < writers else slice(None)
            for name, rows in table.rows.read_own(start, stop, list(numbers)).items():
                if ranks.rank < writers:
                    writer.add(numbers[name], ids[share].start, rows[share])


def _write_tensors(contents: _Contents, writer: ChunkWriter, ranks: Ranks) -> None:
    """Rank 0 writes them. The other hosts of an SPMD program, and all holders of a DTensor, run the same reads."""
    tensors = contents.tensors
    on_all_hosts = {n: tensor for n, tensor in tensors.items() if dense.is_read_together(tensor)}
    if ranks.rank > 0:
        tensors = on_all_hosts
    blocks = (
        (number, first, rows)
        for number in dict.fromkeys([*on_all_hosts, *tensors])
        for first, rows in dense.read_blocks(tensors[number], contents.arrays[number])
    )
    for _ in range(ranks.gather(sum(len(dense.blocks(contents.arrays[number])) for number in tensors))[0]):
        with ranks.together():
            for block in itertools.islice(blocks, 1):
                if ranks.rank == 0:
                    writer.add(*block)
