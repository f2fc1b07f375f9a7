"""`unconvert`: copies a model for serving, with its tables read a block at a time."""

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from torch_tpu_embed import _checks, _torch_compat
from torch_tpu_embed._config import Keys
from torch_tpu_embed._core import locking, transfer
from torch_tpu_embed._core.store import refuse_freed
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._core.vocabulary.state import export
from torch_tpu_embed._modules import drop_ins
from torch_tpu_embed._modules.other_modules import TableLink
from torch_tpu_embed._modules.row_access import row_access
from torch_tpu_embed._modules.table_methods import calling_together
from torch_tpu_embed._modules.table_module import TableModule, follow_resize, locks_of, table_modules, table_ref
from torch_tpu_embed._modules.tpu_embedding import TPUEmbedding, collection_of
from torch_tpu_embed._modules.wrappers import wrapped_child_name
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._runtime import outside_inference_mode, sync_devices_of
from torch_tpu_embed._serving import storage
from torch_tpu_embed._serving.keys import KeyIndex
from torch_tpu_embed._serving.modules import (
    ServedEmbedding,
    ServedEmbeddingBag,
    ServedFeatures,
    ServedTables,
    served_class,
)
from torch_tpu_embed._serving.table import ServedTable
from torch_tpu_embed._tables.table import OWN_WEIGHT
from torch_tpu_embed._tables.weight import table_of_parameter

# For each of this library's modules, `torch.nn`'s like module if there is one, and the served one.
_REPLACEMENTS: dict[Any, tuple[Any, Any]] = {
    drop_ins.Embedding: (nn.Embedding, ServedEmbedding),
    drop_ins.EmbeddingBag: (nn.EmbeddingBag, ServedEmbeddingBag),
    TPUEmbedding: (None, ServedFeatures),
}


@_torch_compat.never_compiled
@outside_inference_mode
def unconvert(model: nn.Module, *, dtype: torch.dtype | None = None) -> nn.Module:
    """A copy of `model` for serving: on the CPU, in eval mode, and made of torch's ops alone. `model` is unchanged.

    Drop-ins become `torch.nn`'s modules. Where torch has no such module, one of this library's takes its place, whose
    `torch.export` program runs without the library. A served `TPUEmbedding` takes the same structure of features, each
    as dense ids or as the pair `(values, offsets)`, with one offset for each bag. Run eagerly, it also takes a
    `Ragged`. With a process group every rank must call, and each gets the whole model.

    Args:
        model: Any module, on any devices. A DDP or `torch.compile` wrapper leaves no trace in the copy.
        dtype: How tables are stored: `torch.float32`, `torch.float16`, `torch.bfloat16`, or `torch.int8` with a scale
            and an offset for each row. By default each keeps its own. Activations keep the dtype that they had.

    Example:
        >>> videos = te.TableConfig(vocabulary_size=1000, dim=16, name="videos")
        >>> embedding = te.TPUEmbedding({"watched": te.FeatureConfig(videos)}, te.Adagrad(0.1))
        >>> served = te.unconvert(embedding, dtype=torch.int8)
        >>> served({"watched": (torch.tensor([3, 14, 15]), torch.tensor([0, 2]))})["watched"].shape
        torch.Size([2, 16])
    """
    has_tables = any(True for _ in table_modules(model))
    if dtype is not None and dtype not in storage.DTYPES:
        raise ValueError(f"dtype must be None or in {storage.DTYPES}. Received: {_checks.show(dtype)}")
    if dtype is not None and not has_tables:
        raise ValueError(
            f"{type(model).__name__} has none of this library's tables to store as {dtype}. Convert it first."
        )
    # What the model holds may copy tables too, as an optimizer does.
    return locking.COPY.run(locks_of(model), locking.allowing, [locking.COPY], _Copier(model, dtype).copy).eval()


def _library_class(module: nn.Module) -> Any:
    return next((kind for kind in _REPLACEMENTS if isinstance(module, kind)), None)


def _check(name: str, module: nn.Module) -> None:
    kind = _library_class(module)
    # The copy keeps the methods of a subclass of `torch.nn`'s module, but not those of a subclass of this library's.
    has_forward = [one for one in type(module).__mro__ if kind and issubclass(one, kind) and "forward" in vars(one)]
    if kind and (has_forward[0] is not kind or "forward" in vars(module)):
        raise TypeError(
            f"{name!r} has a forward of its own in place of {kind.__name__}'s, which the copy would lose. Put that "
            "code in a module that holds the table."
        )
    for key, tensor in itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{key!r} of {name!r} has no values yet: it is lazy, or on the meta device.")
        if tensor.numel():
            refuse_freed(tensor, f"{key!r} of {name!r}")


class _Copier:
    """Makes a deep copy whose memo already holds the host tensors and the modules that replace tables."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self._model, self._dtype = model, dtype
        self._memo: dict[int, Any] = {}
        self._tables: dict[int, Any] = {}  # by the identity of what a module holds as the table's Parameter
        self._unfilled: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []

    def copy(self) -> nn.Module:
        for name, module in self._model.named_modules():
            _check(name or type(module).__name__, module)
        # A pending step runs as its usual graph.
        sync_devices_of(itertools.chain(self._model.parameters(), self._model.buffers()))
        modules = list(self._model.modules())
        links = [one for module in modules for one in _torch_compat.state_dict_hooks(module).values()]
        self._memo.update({id(link): None for link in links if isinstance(link, TableLink)})
        for module in modules:
            if id(module) not in self._memo:
                self._replace(module)
        replaced_states = [state for _, state, _ in self._unfilled]
        for state in [*replaced_states, *(vars(module) for module in modules if id(module) not in self._memo)]:
            _torch_compat.tree_map_only(Tensor, self._on_host, state)
        for module in reversed(modules):
            if child := wrapped_child_name(module):
                self._memo[id(module)] = copy.deepcopy(getattr(module, child), self._memo)
        for new, state, added in self._unfilled:
            new.__setstate__(copy.deepcopy(state, self._memo))
            for name, value in added.items():
                setattr(new, name, value)
        result = copy.deepcopy(self._model, self._memo)
        for hooks in map(_torch_compat.state_dict_hooks, result.modules()):
            for number in [number for number, hook in hooks.items() if hook is None]:
                del hooks[number]
        return result

    def _on_host(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._memo:
            values = tensor.detach().to("cpu", copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            self._memo[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
        return self._memo[id(tensor)]

    # Modules

    def _replace(self, module: nn.Module) -> None:
        if isinstance(module, TPUEmbedding):
            inputs = collection_of(module).inputs
            tables = ServedTables({name: self._served_table(module.tables[name]) for name in module.tables})
            self._memo[id(module.tables)] = tables
            self._memo.update({id(module.tables[name]): tables[name] for name in tables})
            features = [dict(vars(feature)) for feature in inputs.features]
            self._stand_in(module, ServedFeatures, skeleton=inputs.structure.skeleton(), features=features)
        elif isinstance(module, drop_ins.DropIn):
            follow_resize(module)
            self._replace_drop_in(module)
        elif isinstance(module, TableModule):  # one of `embedding.tables`, which the model holds by itself
            self._memo[id(module)] = self._served_table(module)

    def _replace_drop_in(self, module: drop_ins.DropIn) -> None:
        stock, served = _REPLACEMENTS[_library_class(module)]
        own_class = parametrize.type_before_parametrizations(module)
        # These are the user's subclasses of `torch.nn`'s module, which `convert` has kept.
        subclasses: list[Any] = [
            kind for kind in own_class.__mro__ if issubclass(kind, stock) and not issubclass(kind, TableModule)
        ]
        tensor = module.weight
        if self._dtype in (None, tensor.dtype) and not table_ref(module).table.config.keys:
            self._stand_in(module, subclasses[0], weight=self._parameter(module, tensor))
            return
        if subclasses[0].forward is not stock.forward:
            raise TypeError(
                f"{subclasses[0].__name__} has a forward of its own, which may read its weight, so it cannot be stored "
                f"as {self._dtype}. Leave dtype out, or put that code in a module that holds the table."
            )
        if subclasses[0] is not stock:
            served = served_class(served, subclasses[0])
        (feature,) = table_ref(module).collection.inputs.features
        self._stand_in(module, served, table=self._served_table(module), feature=dict(vars(feature)))

    def _stand_in(self, module: nn.Module, kind: type[nn.Module], **added: Any) -> None:
        """Notes a module of class `kind`, which will get the attributes and hooks of `module`, and `added`."""
        state = {
            name: value
            for name, value in nn.Module.__getstate__(module).items()
            if name not in ("_table", OWN_WEIGHT, WEIGHT)
        }
        state["_parameters"] = {name: one for name, one in module._parameters.items() if name != WEIGHT}
        if parametrize.is_parametrized(module, WEIGHT):  # The copy has the weight that was computed.
            state["_modules"] = {name: one for name, one in module._modules.items() if name != "parametrizations"}
        new = self._memo[id(module)] = object.__new__(kind)
        self._unfilled.append((new, state, added))

    # Tables

    def _parameter(self, module: TableModule, tensor: Tensor) -> Tensor:
        """It stays tied to any other module that holds it."""
        if not table_of_parameter(tensor):
            table_ref(module).collection.lookups.raise_device_errors()
            if isinstance(tensor, nn.Parameter):
                return self._on_host(tensor)
            return nn.Parameter(tensor.detach().to("cpu", copy=True), tensor.requires_grad)
        if id(tensor) not in self._memo:
            weight = storage.allocate(*table_ref(module).table.shape, tensor.dtype)
            for rows, values in _blocks(module):
                weight[rows.start : rows.stop] = values
            self._memo[id(tensor)] = nn.Parameter(weight, tensor.requires_grad)
        return self._memo[id(tensor)]

    def _served_table(self, module: TableModule) -> ServedTable:
        table, tensor = table_ref(module).table, module.weight
        max_norm = getattr(module, "max_norm", None)  # Lookups would scale each row before they read it.
        identity = id(tensor if isinstance(tensor, nn.Parameter) and max_norm is None else module)
        if identity not in self._tables:
            (size, dim), dtype = table.shape, self._dtype or tensor.dtype
            stored = storage.allocate(size + 1, dim, dtype)
            index = None if table.key_map is None else _key_index(table.key_map)
            for rows, values in _blocks(module):
                if max_norm is not None:
                    values = values.renorm(module.norm_type, 0, max_norm)
                name_row = functools.partial(_name_row, table.config.keys, index, rows)
                stored[rows.start : rows.stop] = storage.encode(values, dtype, table.name, name_row)
            self._tables[identity] = ServedTable(table.config, stored, tensor.dtype, index)
        return self._tables[identity]


def _key_index(key_map: KeyMap) -> KeyIndex:
    state = export(key_map)
    rows = np.flatnonzero(state.last_seen)
    return KeyIndex(key_map.capacity, state.keys[rows], rows)


def _name_row(keys: Keys, index: KeyIndex | None, rows: range, number: int) -> str:
    """Names one of `rows` by the id that `write_rows` takes, if one is known."""
    row = rows[number]
    ids = [row] if not keys else [] if index is None else index.keys[index.rows == row].tolist()
    return f"The row of id {ids[0]}" if ids else f"Row {row} of .weight"


def _blocks(module: TableModule) -> Iterator[tuple[range, Tensor]]:
    """FlatBags of rows that cover a table, with their weights on the host."""
    with calling_together(module, "copying"):
        access = row_access(module)
    size, dim = table_ref(module).table.shape
    for rows in transfer.in_blocks(range(size), max(4 * dim, 512)):
        yield rows, access.read(np.arange(rows.start, rows.stop), WEIGHT)
