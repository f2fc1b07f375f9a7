"""`Table`: one table of an engine, as modules, the optimizer and checkpoints see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tpu_embed._engine.autograd import attach, current_backward, device_work
from torch_tpu_embed._engine.engine import Engine
from torch_tpu_embed._engine.handle import Handle
from torch_tpu_embed._engine.storage import Storage
from torch_tpu_embed._plan import WEIGHT


@dataclass(frozen=True)
class Table:
    """Apart from `handle`, `shape`, `slots` and `check`, its members are for tables with a rule."""

    engine: Engine
    index: int
    is_drop_in: bool = False

    @property
    def handle(self) -> Handle:
        return self.engine.handles[self.index]

    @property
    def shape(self) -> tuple[int, int]:
        config = self.engine.tables[self.index]
        return config.vocabulary_size, config.dim

    @property
    def storage(self) -> Storage:
        return self.engine.storage(self.index)

    @property
    def is_sharded(self) -> bool:
        return self.engine.placement.exchange.shards > 1

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The logical shape of the weights and of each slot."""
        return {name: self.shape[: 1 if field.rowwise else 2] for name, field in self.storage.fields.items()}

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Whole fields in their logical shapes."""
        self.engine.check_deferred()
        shapes = self.shapes()
        return {name: whole.view(shapes[name]) for name, whole in self.storage.read_all(names).items()}

    def slots(self) -> dict[str, Tensor]:
        return self.read([name for name in self.storage.fields if name != WEIGHT]) if self.handle.rule else {}

    def check(self, name: str, values: object) -> None:
        """Refuses values that `write` cannot take for the field `name`."""
        shape = self.shape if name == WEIGHT else self.shapes()[name]
        if not isinstance(values, Tensor) or tuple(values.shape) != shape or values.is_meta:
            found = f"{list(values.shape)} on {values.device}" if isinstance(values, Tensor) else type(values)
            raise ValueError(
                f"size mismatch for {name} of table {self.handle.name!r}: expected a tensor of shape "
                f"{list(shape)}, but received {found}."
            )

    def write(self, values: Mapping[str, Tensor]) -> None:
        for name, whole in values.items():
            self.check(name, whole)
        self.storage.write_all({name: whole.cpu().reshape(self.shape[0], -1) for name, whole in values.items()})

    @property
    def is_viewable(self) -> bool:
        """Whether `weight` gives the storage itself, so that writing to it changes the table."""
        return self.storage.backend.view(self.storage.member, WEIGHT) is not None

    def weight(self) -> Tensor:
        """The whole table on its device. Its gradient joins the row gradients."""
        backend, member = self.storage
        if self.is_viewable or self.is_sharded:
            whole = self.storage.read_all([WEIGHT])[WEIGHT].to(backend.device)
        else:
            with device_work(backend.device):
                whole = backend.weight(member)
        parameter = self.handle.parameter
        return attach([whole], [parameter.requires_grad], [parameter], self._receive)[0]

    def _receive(self, gradients: Sequence[Tensor | None], due: Sequence[bool]) -> list[None]:
        if self.is_sharded:
            raise RuntimeError(
                f"A gradient reached .weight of table {self.handle.name!r}, which is sharded, so it would need "
                "the whole table on one device. Look up the rows that the loss needs, use .weight.detach(), or "
                "leave this table unsharded."
            )
        if gradients[0] is not None and due[0]:
            self.storage.backend.check_whole_gradient(self.handle.name)
            number, member = self.engine.places[self.index]
            pending = self.engine.pending[number]
            pending.check_room(frozenset([member]), current_backward())
            pending.add_dense(member, gradients[0].detach().to_dense().to(torch.float32, copy=True), current_backward())
        return [None]

    def discard_gradients(self) -> None:
        number, member = self.engine.places[self.index]
        self.engine.pending[number].discard(member)
