"""`save`: new files first, then the manifest in one step, and only then the removal of the old files."""

import contextlib
import itertools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _xla
from torch_tpu_embed._checkpoint import dense, manifest, values
from torch_tpu_embed._checkpoint.chunks import ChunkWriter, size_problem
from torch_tpu_embed._checkpoint.folder import Folder, Path, open_folder
from torch_tpu_embed._checkpoint.manifest import Array, Chunk, File, Manifest, SavedTable, dtype_name
from torch_tpu_embed._checkpoint.state import ModelState
from torch_tpu_embed._checkpoint.team import Team, spmd_hosts
from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._plan import WEIGHT


@torch._disable_dynamo
def save(model: nn.Module, path: Path, extra: Any = None) -> None:
    """Saves a whole model, with its tables' slots and rates, a block at a time.

    The checkpoint that is already at `path` stays whole until the new one is, and other files there are left
    alone. Under `torch.distributed` every rank must call: each writes its own rows, and rank 0 the rest.

    Args:
        model: Any module. A DDP or `torch.compile` wrapper leaves no trace in the checkpoint.
        path: A folder, new or existing, or its fsspec URL.
        extra: What `load` will return, such as the state dicts of the dense optimizer and of a scheduler:
            nested dicts, lists, tuples, tensors, strings, numbers and None.
    """
    team = Team(model)
    with team.together():
        contents, folder = _Contents(ModelState(model), extra), open_folder(path)
    team.require_same(contents.table_layout, "tables")
    data_folder = manifest.data_folder(team.gather(manifest.new_token())[0])
    try:
        with team.together():
            if team.rank == 0:
                _sweep(folder)  # the leftovers of a killed save may hold the space that this one needs
        with team.together():
            folder.create(data_folder)
        written = team.gather(_write(contents, folder, data_folder, team))
        with team.together():
            if team.rank == 0:
                _commit(folder, contents.manifest(data_folder, written))
    except Exception:
        if team.rank == 0:
            with contextlib.suppress(Exception):
                _sweep(folder)
        raise


class _Contents:
    """What a save will write. Making it refuses whatever cannot be saved."""

    def __init__(self, state: ModelState, extra: Any) -> None:
        self.arrays: list[Array] = []
        self.tensors: dict[int, Tensor] = {}  # by the number of their array
        self._numbers: dict[int, int] = {}  # by the identity of their tensor
        # Sharded arrays come first, so that they have the same numbers on every rank.
        self.fields = {table: self._add_fields(table) for table in dict.fromkeys(state.tables.values())}
        self.table_layout = [list(state.tables), [[array.dtype, array.shape] for array in self.arrays]]
        self._tables = [self._describe(table, numbers) for table, numbers in self.fields.items()]
        self._model = {key: {"tensor": self.fields[table][WEIGHT]} for key, table in state.tables.items()}
        for key, value in (state.tensors | state.others).items():
            self._model[key] = values.encode(value, f"The model's {key!r}", self._add_tensor)
        self._extra = values.encode(extra, "extra", self._add_tensor)
        if any(tensor.device.type == "xla" for tensor in self.tensors.values()):
            _xla.sync()

    def _add_fields(self, table: Table) -> dict[str, int]:
        exchange, numbers = table.storage.backend.exchange, {}
        writers = spmd_hosts() if exchange.parts > 1 else exchange.shards
        for name, shape in table.shapes().items():
            numbers[name] = len(self.arrays)
            self.arrays.append(Array(dtype_name(table.storage.fields[name].dtype), list(shape), writers))
        return numbers

    def _add_tensor(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.arrays)
            self.tensors[len(self.arrays)] = tensor
            self.arrays.append(Array(dtype_name(tensor.dtype), list(tensor.shape)))
        return self._numbers[id(tensor)]

    def _describe(self, table: Table, numbers: dict[str, int]) -> SavedTable:
        handle = table.handle
        assert handle.rule
        return SavedTable(
            weight=numbers[WEIGHT],
            rule=type(handle.rule).__name__,
            slots={name: number for name, number in numbers.items() if name != WEIGHT},
            group=values.encode(handle.saved_group(), f"The group of table {handle.name!r}", self._add_tensor),
            rate_is_callable=callable(handle.rule.learning_rate),
        )

    def manifest(self, data_folder: str, written: list[Any]) -> Manifest:
        """`written` has the files and the chunks of each rank."""
        files = {}
        for own_files, own_chunks in written:
            files.update({name: File(*file) for name, file in own_files.items()})
            for number, chunk in own_chunks:
                self.arrays[number].chunks.append(Chunk(*chunk))
        return Manifest(data_folder, files, self.arrays, self._tables, self._model, self._extra)


def _write(contents: _Contents, folder: Folder, data_folder: str, team: Team) -> tuple[Any, Any]:
    """Writes this rank's files. Ranks keep in step, so that a failure stops all of them at the same block."""
    total = sum(array.rows * array.row_bytes // array.stride for array in contents.arrays)
    with team.progress("Saving", total) as bar:
        writer = ChunkWriter(folder, data_folder, team.rank, bar.update)
        for table, numbers in contents.fields.items():
            _write_table(table, numbers, contents.arrays[numbers[WEIGHT]].stride, writer, team)
        _write_tensors(contents, writer, team)
        with team.together():
            writer.flush()
    return writer.files, writer.chunks


def _write_table(table: Table, numbers: dict[str, int], writers: int, writer: ChunkWriter, team: Team) -> None:
    storage = table.storage
    for start, stop in storage.blocks():
        with team.together():
            if writers == 1 and team.rank > 0 and spmd_hosts() == 1:
                continue
            ids = storage.own_ids(start, stop)
            # The hosts of a mesh all see every row, and share them out.
            share = slice(team.rank, None, writers) if ids.step < writers else slice(None)
            for name, rows in storage.read_own(start, stop, list(numbers)).items():
                if team.rank < writers:
                    writer.add(numbers[name], ids[share].start, rows[share])


def _write_tensors(contents: _Contents, writer: ChunkWriter, team: Team) -> None:
    """Rank 0 writes them. The other hosts of an SPMD program must run the same reads."""
    tensors = contents.tensors
    if team.rank > 0:
        tensors = {n: tensor for n, tensor in tensors.items() if tensor.device.type == "xla" and spmd_hosts() > 1}
    on_xla = [number for number, tensor in tensors.items() if tensor.device.type == "xla"]
    blocks = (
        (number, first, rows)
        for number in dict.fromkeys([*on_xla, *tensors])
        for first, rows in dense.read_blocks(tensors[number], contents.arrays[number])
    )
    for _ in range(team.gather(sum(len(dense.blocks(contents.arrays[number])) for number in tensors))[0]):
        with team.together():
            for block in itertools.islice(blocks, 1):
                if team.rank == 0:
                    writer.add(*block)


def _commit(folder: Folder, saved: Manifest) -> None:
    manifest.check(saved)
    if problem := size_problem(folder, saved):
        raise OSError(
            f"The checkpoint was not saved: {problem}. Every rank must pass the same folder, on storage that they "
            "all see, and nothing else may save there at the same time."
        )
    folder.publish(manifest.NAME, manifest.render(saved), scratch=f"{saved.folder}/{manifest.NAME}")
    try:
        _sweep(folder)
    except OSError as error:
        warnings.warn(f"The checkpoint was saved, but older files remain until the next save: {error}", stacklevel=4)


def _sweep(folder: Folder) -> None:
    """Removes the data of every save but the one that the manifest names now.

    It asks the manifest, since a remote write that reported a failure may yet have happened.
    """
    try:
        live = manifest.read(folder).folder
    except FileNotFoundError:
        live = None
    except ValueError:  # damaged, or of a later format: any of the data may be its own
        return
    for name in filter(manifest.DATA_FOLDER.fullmatch, folder.listing().keys() - {live}):
        files = folder.listing(name)
        ours = [file for file in files if manifest.DATA_FILE.fullmatch(file) or file == manifest.NAME]
        for file in ours:
            folder.remove(f"{name}/{file}")
        if len(ours) == len(files):
            folder.remove_empty_folder(name)
