"""Opens older pickles of modules, which name classes that are gone.

Each class here stands in for one of those. Unpickling gives it the old object's attributes, and it turns itself into
the plain values that a pickle holds today.
"""

import dataclasses
import sys
import types
from typing import Any

from torch_tpu_embed._inputs.batch import Inputs
from torch_tpu_embed._modules import convert, drop_ins, named_tables, tpu_embedding
from torch_tpu_embed._optim import optimizer


class _Attributes:
    """An old object, of which only the attributes are read."""


class _Preparer:
    def __setstate__(self, old: dict[str, Any]) -> None:
        self.__class__ = tpu_embedding.Preparer  # type: ignore[assignment]
        self.__dict__["_inputs"] = Inputs(old["_structure"], old["_features"], old["_routes"])


class _Engine(dict):
    """It becomes what `TableCollection.__reduce__` gives."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        placement, stacks = old["placement"], old["stacks"]
        mesh = getattr(placement.exchange, "_mesh", None)
        capacities: dict[object, dict[bool, Any]] = {key: {} for key in [*range(len(stacks)), "unpooled"]}
        for (key, training), sizes in old["_capacities"].items():
            capacities[key][training] = sizes
        self.update(
            placement=(mesh and [int(one) for one in mesh.device_ids], placement.backend, placement.is_distributed),
            is_drop_in=old["structure"].container is None and old["features"][0].subject.startswith("The input of"),
            inputs=old["prepare"].__getstate__(),
            stacks=[stack.tables for stack in stacks],
            tables=[self._table(old, number) for number in range(len(old["tables"]))],
            capacities=list(capacities.values()),
            dropped=old["dropped"],
        )

    @staticmethod
    def _table(old: dict[str, Any], number: int) -> dict[str, Any]:
        config, handle = old["tables"][number], old["handles"][number]
        (parameter,) = handle.group["params"]
        padding_ids = [row_id for table, row_id in old["_zero_rows"] if table == number]
        saved = {"config": config, "parameter": parameter, "padding_ids": padding_ids}
        if config.optimizer:
            saved["config"] = dataclasses.replace(config, dtype=parameter.dtype)
            saved["fields"] = old["values"][number]
            saved["group"] = {key: value for key, value in handle.group.items() if key != "params"}
            saved["last_called_rate"] = handle.last_called_rate
        return saved


class _Table(list):
    """It becomes what `TableRef.__reduce__` gives."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        self[:] = old["engine"], old["index"]


def _queue(engine: object) -> None:
    """A queue was pickled empty."""


_STAND_INS: dict[str, dict[str, Any]] = {
    "_distributed": {},
    "_distributed.exchange": {"Exchange": _Attributes},
    "_distributed.mesh": {"MeshExchange": _Attributes},
    "_distributed.placement": {"Placement": _Attributes},
    "_engine": {},
    "_engine.engine": {"Engine": _Engine},
    "_engine.handle": {"Handle": _Attributes},
    "_engine.queue": {"Queue": _queue},
    "_engine.table": {"Table": _Table},
    "_inputs.batch": {"Preparer": _Preparer},
    "_nn": {},
    "_nn.convert": {"_new_drop_in": convert.empty_drop_in},
    "_nn.drop_ins": {"Embedding": drop_ins.Embedding, "EmbeddingBag": drop_ins.EmbeddingBag},
    "_nn.tpu_embedding": {
        "TPUEmbedding": tpu_embedding.TPUEmbedding,
        "_Table": named_tables.NamedTable,
        "_Tables": named_tables.Tables,
    },
    "_optim": {"EmbeddingOptimizer": optimizer.EmbeddingOptimizer},
    "_plan": {"Stack": _Attributes},
}


def install() -> None:
    """Puts each stand-in where a pickle will look for it."""
    for path, stand_ins in _STAND_INS.items():
        name = f"torch_tpu_embed.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(stand_ins)
