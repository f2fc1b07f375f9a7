"""`load`: match the model, verify every file, and only then change anything."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from torch_tpu_embed import _checks, _xla
from torch_tpu_embed._checkpoint import dense, manifest, values
from torch_tpu_embed._checkpoint.chunks import ChunkReader, size_problem
from torch_tpu_embed._checkpoint.folder import Folder, Path, open_folder
from torch_tpu_embed._checkpoint.manifest import DTYPES, Manifest, Node, damaged
from torch_tpu_embed._checkpoint.matching import Targets, match
from torch_tpu_embed._checkpoint.state import ModelState
from torch_tpu_embed._checkpoint.team import Team
from torch_tpu_embed._engine.table import Table


@torch._disable_dynamo
def load(model: nn.Module, path: Path) -> Any:
    """Loads what `save` wrote, on any devices and backend, and returns its `extra` with tensors on the CPU.

    Everything is checked before anything changes. Under `torch.distributed` every rank must call.

    Raises:
        FileNotFoundError: `path` holds no checkpoint.
        ValueError: The checkpoint is damaged, is of a later format, or does not fit the model.
    """
    team = Team(model)
    with team.together():
        state, folder = ModelState(model), open_folder(path)
        saved = manifest.read(folder)
        if problem := size_problem(folder, saved):
            raise damaged(problem)
        targets = match(state, saved, folder.describe())
        _refuse_gradients(state)
    team.require_same(saved.folder, "checkpoints")
    with team.progress("Loading", 0) as bar:
        loader = _Loader(folder, saved, targets, ChunkReader(folder, saved, bar.update))
        with team.together():
            files = loader.files_to_verify(team)
            bar.total = sum(saved.files[name].bytes for name in files) + loader.bytes_to_read()
            for name in files:
                loader.reader.verify(name)
            extra = loader.decode(saved.extra)
            others = {key: loader.decode(saved.model[key]) for key in state.others}
            groups = {table: loader.decode_group(node) for table, node in targets.groups.items()}
            _rehearse(state, others)
            if fresh := [key for key, table in state.tables.items() if targets.lacks_slots(table)]:
                warnings.warn(
                    f"Tables {_checks.show(fresh)} were saved with no rule, so their slots start afresh.", stacklevel=3
                )
        with team.together():
            try:
                loader.fill()
            except Exception as error:
                raise RuntimeError(f"The model is partly loaded, so load it again. {error}") from error
            for table, group in groups.items():
                table.handle.restore_group(group)
            state.load_others(others)
            if any(tensor.device.type == "xla" for tensor in state.tensors.values()):
                _xla.sync()  # or the next step's graph would be a new one
    return extra


def _refuse_gradients(state: ModelState) -> None:
    for key, table in state.tables.items():
        if any(pending.members() for pending in table.engine.pending):
            raise RuntimeError(
                f"The tables of {key!r} have gradients, which belong to the weights that a load would replace. "
                "Call step() or zero_grad() first."
            )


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
    def __init__(self, folder: Folder, saved: Manifest, targets: Targets, reader: ChunkReader) -> None:
        self._folder, self._saved, self._targets, self.reader = folder, saved, targets, reader
        self._decoded: dict[int, Tensor] = {}
        # A sharded table takes only its own rows. Of the tables' other arrays nothing is needed.
        unused = {number for table in saved.tables for number in table.slots.values()}
        streamed = [
            (number, table.storage.own_ids(0, table.shape[0]))
            for table, numbers in targets.tables.items()
            for number in numbers.values()
        ]
        streamed += [(number, range(saved.arrays[number].rows)) for _, number in targets.tensors]
        rest = set(range(len(saved.arrays))) - unused - {number for number, _ in streamed}
        self._reads = streamed + [(number, range(saved.arrays[number].rows)) for number in rest]

    def files_to_verify(self, team: Team) -> list[str]:
        """Those that this rank will read, and a share of all, so that none goes unchecked."""
        own = {name for number, rows in self._reads for name in self.reader.files_of(number, rows)}
        return sorted(own.union(list(self._saved.files)[team.rank :: team.size]))

    def bytes_to_read(self) -> int:
        return sum(len(rows) * self._saved.arrays[number].row_bytes for number, rows in self._reads)

    def decode(self, node: Node) -> Any:
        try:
            return values.decode(node, self._tensor)
        except manifest.MALFORMED as error:
            raise damaged(f"{self._folder.describe(manifest.NAME)} holds an invalid value ({error})") from error

    def decode_group(self, node: Node) -> dict[str, Any]:
        group = self.decode(node)
        if not isinstance(group, dict) or "lr" not in group:
            raise damaged(f"{self._folder.describe(manifest.NAME)} holds a table with no rate")
        return group

    def _tensor(self, number: int) -> Tensor:
        if number not in self._decoded:
            array = self._saved.arrays[number]
            self._decoded[number] = torch.empty(array.shape, dtype=DTYPES[array.dtype], device="cpu")
            self._fill_tensor(self._decoded[number], number)
        return self._decoded[number]

    def fill(self) -> None:
        for table, numbers in self._targets.tables.items():
            self._fill_table(table, numbers)
        for tensor, number in self._targets.tensors:
            self._fill_tensor(tensor, number)

    def _fill_tensor(self, tensor: Tensor, number: int) -> None:
        dense.write(tensor, self._saved.arrays[number], functools.partial(self.reader.read, number))

    def _fill_table(self, table: Table, numbers: dict[str, int]) -> None:
        storage = table.storage
        for start, stop in storage.blocks():
            ids = storage.own_ids(start, stop)
            saved = {name: self.reader.read(number, ids) for name, number in numbers.items()}
            storage.write_own(start, storage.initial_slots(len(ids)) | saved)
