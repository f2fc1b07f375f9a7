"""`Embedding` and `EmbeddingBag`: `torch.nn`'s modules on this library's tables."""

import abc
import copyreg
import functools
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tpu_embed import _checks
from torch_tpu_embed._config import TABLE_DTYPES, Keys, TableConfig, Vocabulary, check_keys
from torch_tpu_embed._core.initial import initial_values
from torch_tpu_embed._core.locking import CHANGE
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._devices import Device, place
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.keyed import with_weights
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._keys.hashing import as_key
from torch_tpu_embed._modules.other_modules import TableLink
from torch_tpu_embed._modules.retrieval import Retrieval
from torch_tpu_embed._modules.table_methods import TableMethods
from torch_tpu_embed._modules.table_module import follow_resize, hold_table, lock_of, table_ref
from torch_tpu_embed._rules import SGD, Rule, check_rule
from torch_tpu_embed._tables import creation, functional, tracers
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.lookup import Lookup
from torch_tpu_embed._tensors.wrapper import plain
from torch_tpu_embed._torch_compat import never_compiled, not_compiled_alone, without_subclass_overrides
from xla_utils._shapes.tables import table_lookup

Self = TypeVar("Self", bound="DropIn")

SUBCLASS = "drop-in for the subclass"  # A pickle names a user's class under this key.


def unsupported_option(module: Any, is_stored: bool, dtype: torch.dtype) -> str | None:
    """Why a module with the attributes of `torch.nn`'s cannot be a drop-in, and what to do about it."""
    if module.scale_grad_by_freq:
        return "scale_grad_by_freq=True is not supported. Adagrad also takes smaller steps on frequent rows."
    if module.sparse and not is_stored:
        return (
            "sparse=True must be set when the table is made, and with keys it needs an update rule. Pass an optimizer, "
            "such as torch_tpu_embed.SGD(0.1)."
        )
    if not dtype.is_floating_point or (is_stored and dtype not in TABLE_DTYPES):
        return f"dtype must be either float32 or bfloat16. Received: {dtype}"
    return None


def make_table(
    name: str, weight: Tensor, rule: Rule | None, placement: Placement, *, is_sparse: bool, keys: Keys = None
) -> TableRef:
    """A lone table with the shape, dtype, freezing and values of `weight`. For a dense one, that is its Parameter.

    If `weight` is on the meta device and the table is not, a stored table starts from `torch.nn`'s normal.
    """
    rule = SGD() if is_sparse else rule  # A sparse table starts with the rule that has no slots.
    options: dict[str, Any] = {"dtype": weight.dtype if rule else torch.float32, "trainable": weight.requires_grad}
    size, dim = weight.shape
    config = TableConfig(size, dim, nn.init.normal_, rule, "sum", name, keys=keys, **options)
    feature = Feature(f"The input of {name!r}", 0, name, config.vocabulary_size, table_keys=keys)
    kind = {"is_drop_in": True, "is_sparse": is_sparse}
    return TableRef(creation.create([config], Structure(None), [feature], placement, weights=[weight], **kind), 0)


def note_padding(module: "DropIn") -> None:
    """Makes the module's padding row start at zero whenever its table leaves the meta device. A key has none."""
    if module.padding_idx is not None and not table_ref(module).table.config.keys:
        table_ref(module).table.padding_ids.add(module.padding_idx)


def _padding_id(padding_idx: Any, size: int, keys: Keys) -> int:
    """The id that `padding_idx` means. Without keys, a negative one counts from the end."""
    if keys:
        return as_key(_checks.key("padding_idx", padding_idx))
    index = _checks.integer("padding_idx", padding_idx, -size)
    return index + size if index < 0 else index


class _EqualToStock(abc.ABCMeta):
    """Makes a drop-in's class equal to `torch.nn`'s, for tools that choose modules by their exact class.

    Quantization, Opacus and `type(module) == nn.Embedding` would otherwise pass a table by.
    """

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_stock_class", cls) is other

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_stock_class", cls))

    # It derives from ABCMeta only so that subclasses can be abstract. That one's caches would mix equal classes up.
    __instancecheck__, __subclasscheck__ = type.__instancecheck__, type.__subclasscheck__


class DropIn(TableMethods, Retrieval):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    sparse: bool

    def __setattr__(self, name: str, value: Any) -> None:
        """A `padding_idx` may lie past the end, since the table may be about to grow."""
        if name == "padding_idx" and value is not None and "_table" in self.__dict__:
            table = follow_resize(self).table
            value = _padding_id(value.item() if isinstance(value, Tensor) else value, table.shape[0], table.config.keys)
        super().__setattr__(name, value)

    def _set_up(
        self,
        options: dict[str, Any],
        weight: Tensor | None,
        trainable: bool,
        dtype: torch.dtype | None,
        rule: Rule | None,
        keys: Keys,
        device: Device,
        **placement: Any,
    ) -> None:
        """Does the work of `torch.nn`'s constructor, which would allocate a dense table."""
        nn.Module.__init__(self)
        self.__dict__.update(options)
        check_rule(rule)
        check_keys(keys)
        if weight is not None and isinstance(keys, Vocabulary):
            raise ValueError(
                "A Vocabulary starts with no keys, so given weights would belong to none. Make the table without "
                "them, and call write_rows(keys, weights)."
            )
        size = self.num_embeddings = _checks.integer("num_embeddings", self.num_embeddings, 1)
        dim = self.embedding_dim = _checks.integer("embedding_dim", self.embedding_dim, 1)
        if self.padding_idx is not None:
            if not keys and not -size <= self.padding_idx < size:
                raise ValueError(f"padding_idx must be within num_embeddings, {size}. Received: {self.padding_idx}")
            self.padding_idx = _padding_id(self.padding_idx, size, keys)
        if weight is not None and tuple(weight.shape) != (size, dim):
            raise ValueError(f"Shape of weight, {list(weight.shape)}, does not match [{size}, {dim}].")
        dtype = dtype or (torch.get_default_dtype() if weight is None else weight.dtype)
        is_sparse = bool(self.sparse) and not rule and not keys
        is_stored = is_sparse or rule is not None
        if problem := unsupported_option(self, is_stored, dtype):
            raise ValueError(problem)
        where = place(device_for(weight, device, **placement), **placement)
        if weight is None:
            values = torch.empty(size, dim, dtype=dtype, device="meta" if is_stored else where.runtime.device)
        else:
            values = plain(weight, "from_pretrained").detach().to(None if is_stored else where.runtime.device, dtype)
        parameter = nn.Parameter(values.clone() if values.is_inference() else values, trainable)
        hold_table(self, make_table(type(self).__name__, parameter, rule, where, is_sparse=is_sparse, keys=keys))
        note_padding(self)
        if weight is None and not is_stored:
            self.reset_parameters()
        elif weight is None:
            self._fill_padding_idx_with_zero()

    @classmethod
    def _pretrained(cls: type[Self], embeddings: Tensor, freeze: bool, **keywords: Any) -> Self:
        if not isinstance(embeddings, Tensor) or embeddings.ndim != 2:
            raise ValueError(f"embeddings must be a 2-dimensional tensor. Received: {_checks.show(embeddings)}")
        return cls(*embeddings.shape, _weight=embeddings, **keywords).requires_grad_(not freeze)

    def _reads_stored_table(self) -> bool:
        return table_ref(self).is_stored and self.weight is table_ref(self).table.parameter

    def reset_parameters(self) -> None:
        self._draw_again()
        self._fill_padding_idx_with_zero()

    @CHANGE.method(lock_of)
    def _draw_again(self) -> None:
        has_vocabulary = table_ref(self).table.key_map is not None
        if not self.weight.is_meta:
            table_ref(self).table.forget_keys()
        initializer = nn.init.zeros_ if has_vocabulary else nn.init.normal_
        if not self._reads_stored_table():
            initializer(self.weight)
        elif not self.weight.is_meta:
            table = table_ref(self).stored_table
            # The slots of a sparse table are its optimizer's.
            table.rows.initialize(initial_values(table.name, initializer, *table.shape), keeps_slots=table.is_sparse)
            if not table.is_sparse:
                table.rate.restore_steps(None)
            table.note_write()

    def _fill_padding_idx_with_zero(self) -> None:
        note_padding(self)
        if self.padding_idx is None or self.weight.is_meta or table_ref(self).table.config.keys:
            return
        if self._reads_stored_table():
            CHANGE.run(lock_of(self), table_ref(self).stored_table.rows.zero_row, self.padding_idx)
        else:
            with torch.no_grad():
                self.weight[self.padding_idx].fill_(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if SUBCLASS in state:
            self.__class__ = drop_in_class(state[SUBCLASS])
            self.__setstate__(state["state"])
        else:
            super().__setstate__(state)
            note_padding(self)

    def __prepare_scriptable__(self: Self) -> Self:
        if not tracers.has_stock_lookup(collection := table_ref(self).collection):
            tracers.refuse(collection, "torch.jit.script")
        return self

    def _reader(self) -> functional.Reader:
        weight = self.weight
        with without_subclass_overrides():
            collection, device, dtype = follow_resize(self).collection, weight.device, weight.dtype
        is_stored = bool(collection.stored_tables)  # Then a tensor of another dtype may stand in for the weight.
        # Users may have set an option since the module was made.
        if problem := unsupported_option(self, is_stored, torch.float32 if is_stored else dtype):
            raise ValueError(problem)
        lookups, max_norm = collection.lookups, None if self.max_norm is None else (self.max_norm, self.norm_type)
        lookup = Lookup(collection, {0: weight}, lookups, () if self.training else (0,), max_norm)
        return functional.Reader(lookup, device, lookups.inputs.features[0])

    def extra_repr(self) -> str:
        ref = table_ref(self)
        rule, placement = ref.table.config.optimizer, ref.collection.placement
        shards = f", shards={placement.exchange.shards}" if rule and placement.is_distributed else ""
        keys = f", keys={ref.table.config.keys}" if ref.table.config.keys else ""
        stock, kind = super().extra_repr(), f", optimizer={type(rule).__name__}" if rule else ""
        if ref.collection.is_sparse:
            kind = "" if "sparse=True" in stock else ", sparse=True"
        return stock + kind + keys + shards


def device_for(weight: Tensor | None, device: Device, mesh: Any, **_: Any) -> Device:
    """With no `device`, a table stays where its values are, unless a mesh takes it to XLA."""
    if device is not None or weight is None or (mesh is not None and not weight.is_meta):
        return device
    return weight.device


class Embedding(DropIn, nn.Embedding, metaclass=_EqualToStock):
    """`torch.nn.Embedding`, with checked ids and, with `sparse=True` or an `optimizer`, row updates.

    It maps integer ids of any shape `[...]` to their rows, `[..., embedding_dim]`. The ids may be on the host, where
    they are checked at once, or on the table's device.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The width of a row.
        padding_idx: A row that starts at zero and gets no gradient.
        max_norm, norm_type: Each lookup first scales its rows, in place, to at most this norm of this order.
        scale_grad_by_freq: It is not supported, and must be False.
        sparse: Whether the gradient holds only the rows that were looked up, for a torch optimizer to apply.
        device: Where the table lives.
        dtype: With `sparse` or an `optimizer`, `torch.float32` or `torch.bfloat16`.
        optimizer: The update rule, which an `EmbeddingOptimizer` applies. With neither this nor `sparse`, the
            weight is an ordinary Parameter with a dense gradient.
        keys: `Hashed()` or `Vocabulary()` makes every 64-bit integer a valid id. Such ids stay on the host, and
            `padding_idx` is then a key that reads zeros.
        mesh, process_group, gradient_reduction, backend: As in `TPUEmbedding`.

    Example:
        >>> items = te.Embedding(1000, 16, padding_idx=0, optimizer=te.Adagrad(0.1))
        >>> items(torch.tensor([[3, 14], [15, 0]])).shape
        torch.Size([2, 2, 16])
    """

    _stock_class = nn.Embedding
    Link = TableLink  # Pickles name it so.

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        optimizer: Rule | None = None,
        keys: Keys = None,
        mesh: Any = None,
        process_group: Any = None,
        gradient_reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        options = {name: value for name, value in locals().items() if name in nn.Embedding.__constants__}
        placement = placement_keywords(mesh, process_group, gradient_reduction, backend)
        self._set_up(options, _weight, not _freeze, dtype, optimizer, keys, device, **placement)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        **keywords: Any,
    ) -> "Embedding":
        """As `torch.nn`'s. `keywords` are `optimizer`, `keys` and the placement."""
        options = {name: value for name, value in locals().items() if name in nn.Embedding.__constants__}
        return cls._pretrained(embeddings, freeze, **options, **keywords)

    @not_compiled_alone
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript skips this branch, and cannot read a wrapped method.
            return self._look_up(input)
        return F.embedding(
            tracers.without_negatives(input), self.weight, self.padding_idx, self.max_norm, self.norm_type
        )

    @never_compiled
    @table_lookup
    def _look_up(self, input: Tensor, live: Tensor | None = None) -> Tensor:
        if tracers.needs_stock_lookup(table_ref(self).collection, input):
            return nn.Embedding.forward(self, tracers.without_negatives(input))
        return functional.embedding(self._reader(), input, self.padding_idx, live)


class EmbeddingBag(DropIn, nn.EmbeddingBag, metaclass=_EqualToStock):
    """`torch.nn.EmbeddingBag`, on the device, with checked ids and, with `sparse=True` or an `optimizer`, row updates.

    It maps bags of ids to one vector each, `[bags, embedding_dim]`. The bags are the rows of a `[bags, n]` matrix,
    a `[ids]` vector with `[bags]` offsets, or a `Ragged`.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The width of a row.
        mode: How the rows of a bag combine: "sum", "mean" or "max". Only "sum" takes `per_sample_weights`.
        include_last_offset: Whether the offsets end with the number of ids, and so are `[bags + 1]`.
        padding_idx: An id that is left out of its bag. Its row starts at zero.
        max_norm, norm_type, scale_grad_by_freq, sparse, device, dtype, optimizer, keys: As in `Embedding`.
        mesh, process_group, gradient_reduction, backend: As in `TPUEmbedding`.

    Example:
        >>> tags = te.EmbeddingBag(1000, 16, mode="sum", optimizer=te.Adagrad(0.1))
        >>> tags(torch.tensor([3, 14, 15]), offsets=torch.tensor([0, 2])).shape
        torch.Size([2, 16])
    """

    _stock_class = nn.EmbeddingBag

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        optimizer: Rule | None = None,
        keys: Keys = None,
        mesh: Any = None,
        process_group: Any = None,
        gradient_reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        options = {name: value for name, value in locals().items() if name in nn.EmbeddingBag.__constants__}
        _checks.choice("mode", mode, ("sum", "mean", "max"))
        placement = placement_keywords(mesh, process_group, gradient_reduction, backend)
        self._set_up(options, _weight, True, dtype, optimizer, keys, device, **placement)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **keywords: Any,
    ) -> "EmbeddingBag":
        """As `torch.nn`'s. `keywords` are `optimizer`, `keys` and the placement."""
        options = {name: value for name, value in locals().items() if name in nn.EmbeddingBag.__constants__}
        return cls._pretrained(embeddings, freeze, **options, **keywords)

    @not_compiled_alone
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():
            return self._look_up(input, offsets, per_sample_weights)
        options = self.mode, False, per_sample_weights, self.include_last_offset, self.padding_idx
        return F.embedding_bag(
            tracers.without_negatives(input), self.weight, offsets, self.max_norm, self.norm_type, False, *options
        )

    @never_compiled
    @table_lookup
    def _look_up(
        self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, live: Tensor | None = None
    ) -> Tensor:
        input, per_sample_weights = with_weights(input, per_sample_weights)
        if tracers.needs_stock_lookup(table_ref(self).collection, input, offsets, per_sample_weights):
            if not isinstance(input, Ragged):
                return nn.EmbeddingBag.forward(self, tracers.without_negatives(input), offsets, per_sample_weights)
            weights = per_sample_weights.values if isinstance(per_sample_weights, Ragged) else per_sample_weights
            options = self.mode, False, weights, True, self.padding_idx
            ids = tracers.without_negatives(input.values)
            return F.embedding_bag(ids, self.weight, input.row_splits, self.max_norm, self.norm_type, False, *options)
        reader = self._reader().with_padding(self.padding_idx)
        return functional.embedding_bag(
            reader, input, offsets, per_sample_weights, self.mode, self.include_last_offset, live
        )


@functools.cache
def drop_in_class(stock: type) -> type[DropIn]:
    """The drop-in for `torch.nn`'s class. For a user's subclass, it is a new class that keeps their methods."""
    base = Embedding if issubclass(stock, nn.Embedding) else EmbeddingBag
    if stock in (nn.Embedding, nn.EmbeddingBag):
        return base

    def reduce(self: nn.Module, protocol: int) -> Any:
        """The new class has no name to be pickled under, so the module starts as a `base` and changes its class."""
        return copyreg._reconstructor, (base, object, None), {SUBCLASS: stock, "state": self.__getstate__()}  # type: ignore[attr-defined]

    metaclass = type(base) if issubclass(type(base), type(stock)) else type("Metaclass", (type(stock), type(base)), {})
    return metaclass(stock.__name__, (stock, base), {"__reduce_ex__": reduce})


def placement_keywords(mesh: Any, process_group: Any, gradient_reduction: str, backend: str) -> dict[str, Any]:
    if backend == "sparsecore":
        raise ValueError("backend='sparsecore' serves TPUEmbedding only. Use that, or backend='auto'.")
    return {
        "mesh": mesh,
        "process_group": process_group,
        "gradient_reduction": gradient_reduction,
        "backend": backend,
    }
