"""`Embedding` and `EmbeddingBag`: `torch.nn`'s modules on this library's tables."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_tpu_embed import _checks
from torch_tpu_embed._config import TABLE_DTYPES, TableConfig
from torch_tpu_embed._distributed.placement import Device, Placement, place
from torch_tpu_embed._engine import functional
from torch_tpu_embed._engine.engine import Engine
from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._nn.table_module import TableModule
from torch_tpu_embed._nn.weight import Weight
from torch_tpu_embed._rules import Rule, check_rule

Self = TypeVar("Self", bound="DropIn")


def unsupported_option(module: Any, rule: Rule | None, dtype: torch.dtype) -> str | None:
    """Why a module with the attributes of `torch.nn`'s cannot be a drop-in, and what to do about it."""
    if module.max_norm is not None:
        return f"max_norm={module.max_norm} is not supported. Normalise the output, or use a rule's clip_weight_max."
    if module.scale_grad_by_freq:
        return "scale_grad_by_freq=True is not supported. Adagrad also takes smaller steps on frequent rows."
    if module.sparse and rule is None:
        return "sparse=True needs an update rule. Pass an optimizer, such as torch_tpu_embed.SGD(0.1)."
    if not dtype.is_floating_point or (rule and dtype not in TABLE_DTYPES):
        return f"dtype must be either float32 or bfloat16. Received: {dtype}"
    return None


def make_table(
    name: str, shape: tuple[int, int], values: Any, like: Tensor, rule: Rule | None, placement: Placement
) -> Table:
    """A lone table that starts from `values`, an initializer. `like` gives its dtype and freezing, and with no
    rule is the Parameter itself."""
    dtype = like.dtype if rule else torch.float32
    config = TableConfig(*shape, values, rule, "sum", name, dtype=dtype, trainable=like.requires_grad)
    feature = Feature(f"The input of {name!r}", 0, name, config.vocabulary_size)
    parameter = like if isinstance(like, nn.Parameter) and not rule else None
    return Table(Engine([config], [feature], Structure(None), placement, parameter), 0, is_drop_in=True)


class DropIn(TableModule):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None

    def _set_up(
        self,
        options: dict[str, Any],
        weight: Tensor | None,
        trainable: bool,
        dtype: torch.dtype | None,
        rule: Rule | None,
        device: Device,
        **placement: Any,
    ) -> None:
        """Does the work of `torch.nn`'s constructor, which would allocate a dense table."""
        nn.Module.__init__(self)
        self.__dict__.update(options)
        check_rule(rule)
        size = self.num_embeddings = _checks.integer("num_embeddings", self.num_embeddings, 1)
        dim = self.embedding_dim = _checks.integer("embedding_dim", self.embedding_dim, 1)
        if self.padding_idx is not None:
            if not -size <= self.padding_idx < size:
                raise ValueError(f"padding_idx must be within num_embeddings, {size}. Received: {self.padding_idx}")
            self.padding_idx = _checks.integer("padding_idx", self.padding_idx, -size) % size
        if weight is not None and tuple(weight.shape) != (size, dim):
            raise ValueError(f"Shape of weight, {list(weight.shape)}, does not match [{size}, {dim}].")
        dtype = dtype or (torch.get_default_dtype() if weight is None else weight.dtype)
        if problem := unsupported_option(self, rule, dtype):
            raise ValueError(problem)

        if isinstance(weight, Weight):
            weight = weight.detach().clone()
        where = place(home_of(weight, device, **placement), **placement)
        like = torch.empty(0, dtype=dtype, device="cpu", requires_grad=trainable)
        if rule is None:
            values = torch.empty(size, dim, dtype=dtype, device=where.device) if weight is None else weight.detach()
            like = nn.Parameter(values.to(where.device, dtype), trainable)
        initializer = nn.init.normal_ if weight is None or weight.is_meta else weight
        self._hold(make_table(type(self).__name__, (size, dim), initializer, like, rule, where))
        if weight is None and rule is None:
            self.reset_parameters()
        elif weight is None:
            self._fill_padding_idx_with_zero()

    @classmethod
    def _pretrained(cls: type[Self], embeddings: Tensor, freeze: bool, **keywords: Any) -> Self:
        if not isinstance(embeddings, Tensor) or embeddings.ndim != 2:
            raise ValueError(f"embeddings must be a 2-dimensional tensor. Received: {_checks.show(embeddings)}")
        return cls(*embeddings.shape, _weight=embeddings, **keywords).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        if not self._has_rule:
            nn.init.normal_(self.weight)
        elif not self._parameter().is_meta:
            self._table.storage.initialize(self._table.handle.name, nn.init.normal_)
        self._fill_padding_idx_with_zero()

    def _fill_padding_idx_with_zero(self) -> None:
        if self.padding_idx is None:
            return
        if not self._has_rule:
            with torch.no_grad():
                self.weight[self.padding_idx].fill_(0)
        else:
            self._table.engine.zero_row(self._table.index, self.padding_idx)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = not self._has_rule and self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self._fill_padding_idx_with_zero()
        return self

    def _reader(self, padding_id: int | None = None) -> functional.Reader:
        engine, parameter = self._table.engine, self._parameter()
        if problem := unsupported_option(self, self._table.handle.rule, parameter.dtype):  # if set since construction
            raise ValueError(problem)
        feature = engine.features[0]
        if padding_id is not None:
            feature = dataclasses.replace(feature, padding_id=padding_id)
        return functional.Reader(engine, parameter, feature)

    def extra_repr(self) -> str:
        rule, placement = self._table.handle.rule, self._table.engine.placement
        shards = f", shards={placement.exchange.shards}" if rule and placement.is_distributed else ""
        return super().extra_repr() + (f", optimizer={type(rule).__name__}" if rule else "") + shards


def home_of(weight: Tensor | None, device: Device, mesh: Any, **_: Any) -> Device:
    """With no `device`, a table stays where its values are, unless a mesh takes it to XLA."""
    if device is not None or weight is None or (mesh is not None and not weight.is_meta):
        return device
    return weight.device


class Embedding(DropIn, nn.Embedding):
    """`torch.nn.Embedding`, with checked ids and, given an `optimizer`, in-place row updates.

    The keywords from `optimizer` on are `TPUEmbedding`'s.
    """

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
        mesh: Any = None,
        process_group: Any = None,
        gradient_reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        options = {name: value for name, value in locals().items() if name in nn.Embedding.__constants__}
        placement = placement_keywords(mesh, process_group, gradient_reduction, backend)
        self._set_up(options, _weight, not _freeze, dtype, optimizer, device, **placement)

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
        """As `torch.nn`'s. `keywords` are `optimizer` and the placement."""
        options = {name: value for name, value in locals().items() if name in nn.Embedding.__constants__}
        return cls._pretrained(embeddings, freeze, **options, **keywords)

    @torch._disable_dynamo
    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(self._reader(), input, self.padding_idx)


class EmbeddingBag(DropIn, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, on the device, with checked ids and, given an `optimizer`, in-place row updates.

    It also takes a `Ragged` as input. The keywords from `optimizer` on are `TPUEmbedding`'s.
    """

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
        mesh: Any = None,
        process_group: Any = None,
        gradient_reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        options = {name: value for name, value in locals().items() if name in nn.EmbeddingBag.__constants__}
        _checks.choice("mode", mode, ("sum", "mean", "max"))
        placement = placement_keywords(mesh, process_group, gradient_reduction, backend)
        self._set_up(options, _weight, True, dtype, optimizer, device, **placement)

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
        """As `torch.nn`'s. `keywords` are `optimizer` and the placement."""
        options = {name: value for name, value in locals().items() if name in nn.EmbeddingBag.__constants__}
        return cls._pretrained(embeddings, freeze, **options, **keywords)

    @torch._disable_dynamo
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        reader = self._reader(self.padding_idx)
        return functional.embedding_bag(reader, input, offsets, per_sample_weights, self.mode, self.include_last_offset)


def placement_keywords(mesh: Any, process_group: Any, gradient_reduction: str, backend: str) -> dict[str, Any]:
    if backend == "sparsecore":
        raise ValueError("backend='sparsecore' serves TPUEmbedding only. Use that, or backend='auto'.")
    return {
        "mesh": mesh,
        "process_group": process_group,
        "gradient_reduction": gradient_reduction,
        "backend": backend,
    }
