"""What a lookup does under a tracer or a transform, which cannot follow this library's kernels.

A dense drop-in with no keys runs `torch.nn`'s lookup there, and under `torch.func` a stored one does too. Any other
table refuses.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._tables.collection import TableCollection
from torch_tpu_embed._tables.table import Table

_VMAP = "torch.func.vmap"


def needs_stock_lookup(collection: TableCollection, *inputs: Any) -> bool:
    """Whether a tracer or a transform is running. If so, it raises unless `torch.nn`'s lookup can stand in."""
    if (tracer := active_tracer()) is None:
        return False
    if not has_stock_lookup(collection):
        if tracer == _VMAP and _is_unaffected_by_vmap(collection.tables, inputs):
            return False
        if not (tracer.startswith("torch.func") and collection.is_drop_in and not collection.tables[0].config.keys):
            refuse(collection, tracer)
    return True


def without_negatives(ids: Tensor) -> Tensor:
    """Ids for `torch.nn`'s lookup, with each negative one moved past the end of any table.

    Both raise in torch. But the traced lookup may be converted to ONNX, which counts negative ids from the end.
    """
    return ids.clamp(min=0) + (ids < 0) * 0x7FFFFFFF


def refuse_recording(table: Table) -> None:
    """Raises if a tracer is running, which would keep the ids of a call on chosen rows as constants."""
    if (tracer := active_tracer()) is not None and not tracer.startswith("torch.func"):
        raise RuntimeError(
            f"{tracer} cannot follow a call on chosen rows of table {table.name!r}, which runs on the host. Make the "
            "call outside the traced code, or look the rows up by calling the module."
        )


def has_stock_lookup(collection: TableCollection) -> bool:
    return collection.is_drop_in and not collection.stored_tables and not collection.tables[0].config.keys


def refuse(collection: TableCollection, tracer: str) -> NoReturn:
    table = next(iter(collection.stored_tables.values()), collection.tables[0])
    cause = "is in a TPUEmbedding" if not collection.is_drop_in else "has keys"
    if collection.stored_tables:
        cause = "is sparse" if collection.is_sparse else "has an update rule"
    raise RuntimeError(
        f"{tracer} cannot follow a lookup in table {table.name!r}, which {cause}. Give it "
        "torch_tpu_embed.unconvert(model), a copy that is made of torch's ops, or only the layers above the tables."
    )


def active_tracer() -> str | None:
    if torch.compiler.is_exporting():
        return "torch.export"
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    if _torch_compat.is_fx_tracing():
        return "torch.fx"
    if transforms := _torch_compat.function_transforms():
        return _VMAP if set(transforms) == {"Vmap"} else "torch.func"
    return None


def _is_unaffected_by_vmap(tables: Sequence[Table], inputs: Any) -> bool:
    batched: list[bool] = []
    _torch_compat.tree_map_only(Tensor, lambda tensor: batched.append(_torch_compat.is_transformed(tensor)), inputs)
    return not any(batched) and not (torch.is_grad_enabled() and any(one.parameter.requires_grad for one in tables))
