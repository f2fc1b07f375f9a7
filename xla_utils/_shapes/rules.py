"""What ATen's operators do with padded operands, other than reduce or write them.

A rule gives the operator's result, or `NotImplemented` to have its decomposition run instead.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from xla_utils._graph import call_with_names
from xla_utils._lowerings.operators import is_pointwise, run_aten
from xla_utils._shapes import selection
from xla_utils._shapes.padded import (
    Check,
    Padded,
    ShapeMismatchError,
    align,
    as_padded,
    defer,
    fill_padding,
    refuse,
    rows_of,
)


@dataclasses.dataclass(frozen=True)
class Size:
    """A size that depends on data: its value on the device, and its value if all padding were true rows."""

    count: torch.Tensor
    bound: int


@dataclasses.dataclass(frozen=True)
class Call:
    """An operator with its arguments by name. `example` is its traced result, which has symbolic sizes."""

    op: torch._ops.OpOverload
    arguments: dict[str, Any]
    example: Any
    device: torch.device

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def input(self) -> Any:
        return next(iter(self.arguments.values()))

    def padded_names(self) -> set[str]:
        leaves = {key: pytree.tree_leaves(value) for key, value in self.arguments.items()}
        return {key for key in leaves if any(isinstance(leaf, Padded) for leaf in leaves[key])}

    def dims(self) -> list[int]:
        """The dimensions of the first operand that the operator works along: all, unless it names some."""
        rank = rows_of(pytree.tree_leaves(self.input)[0]).dim()
        named = pytree.tree_leaves([self.arguments.get(key) for key in _DIM_ARGUMENTS])
        return [dim % max(rank, 1) for dim in named if dim is not None] or list(range(rank))

    def run(self, input: Any, /, **changes: Any) -> Any:
        """Run the operator itself, with another first argument and `changes` to the rest."""
        arguments = {**self.arguments, **changes, next(iter(self.arguments)): input}
        if self.device.type != "xla":
            return call_with_names(self.op, arguments)
        return run_aten(self.op, arguments, getattr(self.example, "dtype", None))


Rule = Callable[[Call], Any]

_DIM_ARGUMENTS = ("dim", "dims", "dimension", "dim0", "dim1", "dim2")
# Their dimension counts in their result, or is the only one that they do not work along.
_OTHER_USES_OF_DIM = frozenset({"unsqueeze", "stack", "diag_embed", "permute", "renorm", "_weight_norm_interface"})
# These run by a rule of their own or by their decomposition. torch-xla scales dropout by 1 / p, runs the derivative
# of glu on the host, and takes no weight with rows in prelu.
_NOT_RUN_DIRECTLY = frozenset({"native_dropout", "glu", "_prelu_kernel"})
# Their index may have fewer rows than their other operands, so their own rules serve along every dimension.
BY_ELEMENT = frozenset({"gather", "scatter", "scatter_add", "scatter_reduce"})
# Elementwise too, though `is_pointwise` leaves them out.
_ELEMENTWISE = frozenset(
    {"_to_copy", "copy", "fill", "masked_fill", "leaky_relu"}
    | {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")}
    | {"bernoulli", "uniform", "normal_functional", "exponential", "zero"}
)


def general_rule(call: Call) -> Rule | None:
    """The rule that an operator's tags or schema call for, whatever its name."""
    if call.name in _NOT_RUN_DIRECTLY or call.name in BY_ELEMENT:
        return None
    if (is_pointwise(call.op) or call.name in _ELEMENTWISE) and call.name != "equal":
        return _elementwise
    names_dims = not call.arguments.keys().isdisjoint(_DIM_ARGUMENTS) and call.name not in _OTHER_USES_OF_DIM
    if names_dims and call.padded_names() and 0 not in call.dims():
        return _along_other_dims
    if call.name in ("any", "all") and call.arguments.get("dim") == []:  # to these alone, it means no dimension
        return lambda call: call.input.with_rows((call.input.rows != 0).to(call.example.dtype))
    return None


def elementwise(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    func = _FILLS.get(name.rstrip("_"), func)
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    rank = max(rows_of(tensor).dim() for tensor in tensors)
    if any(isinstance(tensor, Padded) and tensor.rows.dim() != rank for tensor in tensors):
        refuse(name, "when broadcasting moves a size that depends on data from the first dimension")
    with_rows = [t for t in tensors if isinstance(t, Padded) or (t.dim() == rank and len(t) != 1)]
    aligned = dict(zip(map(id, with_rows), align(name, with_rows)))
    first = next(iter(aligned.values()))
    padded_rows = next(tensor.rows for tensor in tensors if isinstance(tensor, Padded))

    def prepare(leaf: Any) -> Any:
        if id(leaf) in aligned:
            return aligned[id(leaf)].filled(1)
        if not isinstance(leaf, torch.Tensor) or not leaf.requires_grad:
            return leaf
        # A broadcast operand sums its gradient over all rows, so it needs padding of its own.
        if leaf.dim() == 0:
            leaf = leaf.to(padded_rows.device, torch.result_type(padded_rows, leaf))
        shape = (len(first.rows), *([1] * rank + list(leaf.shape))[len(leaf.shape) + 1 :])
        return fill_padding(leaf.expand(shape), first.count, 1)

    args, kwargs = pytree.tree_unflatten([prepare(leaf) for leaf in leaves], structure)
    return pytree.tree_map(first.with_rows, func(*args, **kwargs))


def _masked_fill(*args: Any, **kwargs: Any) -> torch.Tensor:
    """A value with a gradient is given rows, which the operator itself would refuse."""
    given = {**dict(zip(("self", "mask", "value"), args)), **kwargs}
    input, mask, value = given["self" if "self" in given else "input"], given["mask"], given["value"]
    if isinstance(value, torch.Tensor) and value.requires_grad:
        return torch.where(mask, value.to(input), input)
    return input.masked_fill(mask, value)


def _fill(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Likewise. torch-xla would also read a tensor's value on the host."""
    input, value = (*args, *kwargs.values())
    if isinstance(value, torch.Tensor):
        return value.to(input).expand_as(input).clone()
    return input.clone().fill_(value)


_FILLS = {"masked_fill": _masked_fill, "fill": _fill}


def _elementwise(call: Call) -> Any:
    """A size as an operand, such as the divisor of a mean, is its count."""
    arguments = {key: value.count if isinstance(value, Size) else value for key, value in call.arguments.items()}
    has_size = any(isinstance(value, Size) for value in call.arguments.values())
    if has_size and call.op._overloadname.endswith("Scalar"):
        call = dataclasses.replace(call, op=getattr(call.op.overloadpacket, "Tensor", None) or refuse(call.name))

    def run(**operands: Any) -> Any:
        if call.name == "copy":  # the operator has no derivative
            return operands["src"].to(operands["self"]).expand_as(operands["self"]).clone()
        return call.run(next(iter(operands.values())), **operands)

    return elementwise(call.name, run, (), arguments) if call.padded_names() else run(**arguments)


def _each_row(call: Call, names: Sequence[str], **changes: Any) -> Any:
    """Run an operator that treats each row by itself. `names` are its arguments that have rows."""
    if not call.padded_names() <= set(names):
        refuse(call.name, f"when the size of its {min(call.padded_names() - set(names))} depends on data")
    leaves, structure = pytree.tree_flatten({name: call.arguments[name] for name in names})
    aligned = align(call.name, leaves)
    # Padding repeats a true row, so it brings no infinity into a weight's gradient that was not there.
    rows = [operand.rows if call.op.is_view else operand.repeating() for operand in aligned]
    operands = {**call.arguments, **pytree.tree_unflatten(rows, structure), **changes}
    if isinstance(index := operands.get("index"), torch.Tensor):
        size = operands["self"].size(operands["dim"])
        checked = aligned[0].with_rows(index) if "index" in names else index
        operands["index"] = selection.checked_index(checked, size, operands["self"], call.name == "index_fill")
    return pytree.tree_map(aligned[0].with_rows, call.run(next(iter(operands.values())), **operands))


def _along_other_dims(call: Call) -> Any:
    rank = rows_of(pytree.tree_leaves(call.input)[0]).dim()

    def has_rows(value: Any) -> bool:
        """A lone row is broadcast. If the operator could not do that, its trace would have failed."""
        if isinstance(value, torch.Tensor) and not isinstance(value, Padded) and value.shape[:1] == (1,):
            return False
        return all(isinstance(leaf, torch.Tensor) and rows_of(leaf).dim() == rank for leaf in pytree.tree_leaves(value))

    return _each_row(call, [key for key, value in call.arguments.items() if value != [] and has_rows(value)])


def _layer(*names: str, rank: int = 2) -> Rule:
    """The rule of an operator whose arguments `names` have a row for each sample, given at least `rank` dims."""

    def rule(call: Call) -> Any:
        if rows_of(call.arguments[names[0]]).dim() < rank:
            refuse(call.name, "across a dimension whose size depends on data")
        bounds = {key: len(call.input.rows) for key, value in call.arguments.items() if isinstance(value, Size)}
        return _each_row(call, names, **bounds)

    return rule


def _addmm(call: Call) -> Any:
    """A bias with a row for each sample is left to the decomposition."""
    bias = call.arguments["self"]
    return NotImplemented if isinstance(bias, Padded) or bias.shape[:-1].numel() > 1 else _layer("mat1")(call)


def _layer_norm(call: Call) -> Any:
    return _layer("input", rank=len(call.arguments["normalized_shape"]) + 1)(call)


def _pad(call: Call) -> Any:
    return _layer("self", rank=len(call.arguments["pad"]) // 2 + 1)(call)


def _embedding(call: Call) -> Padded:
    weight, ids = call.arguments["weight"], call.arguments["indices"]
    if isinstance(weight, Padded):
        refuse(call.name, "with a table whose size depends on data (write table[ids])")
    for option in ("scale_grad_by_freq", "sparse"):
        if call.arguments[option]:
            refuse(call.name, f"with {option}")
    return ids.with_rows(call.run(weight, indices=selection.checked_index(ids, len(weight), weight, False)))


def _index(call: Call) -> Any:
    indices = [slice(None) if index is None else index for index in call.arguments["indices"]]
    return selection.getitem(call.input, tuple(indices))


def _index_select(call: Call) -> Any:
    index = call.arguments["index"]
    return selection.take(call.input, [index if rows_of(index).dim() else index[None]], allow_negative=False)


def _view(call: Call) -> Padded:
    """True elements come first in every shape, so only the count changes."""
    source, tail = call.input, tuple(map(int, call.example.shape[1:]))
    before, after = math.prod(source.rows.shape[1:]), math.prod(tail)
    if call.example.dtype != source.rows.dtype:
        refuse(call.name, "as another dtype")
    if before == after and call.example.dim():
        return source.with_rows(source.rows.reshape(len(source.rows), *tail))
    if call.example.dim() and after and not before:
        return as_padded(source.rows.reshape(0, *tail))
    if not call.example.dim() or not after:
        refuse(call.name, "to this shape")
    if before % after == 0:
        return Padded.of(source.rows.reshape(-1, *tail), source.count * (before // after))

    def error(count: int) -> Exception:
        return ShapeMismatchError(f"{count * before} elements cannot be viewed as rows of a different size, {after}")

    defer(Check([source.count], error, lambda count: count * before % after == 0))
    flat = F.pad(source.rows.reshape(-1), (0, -source.rows.numel() % after))
    return Padded.of(flat.reshape(-1, *tail), selection.divide(source.count * before, after))


def _expand(call: Call) -> Padded:
    source, first, tail = call.input, call.arguments["size"][0], list(map(int, call.example.shape[1:]))
    if isinstance(source, Padded):
        return source.with_rows(source.rows.expand(-1, *tail))
    if source.dim() > len(tail) and len(source) != 1:
        return as_padded(source.expand(-1, *tail))  # the trace has required that it has this many rows
    return Padded.of(source.expand(max(first.bound, 1), *tail), first.count)


def _keeps_rows(call: Call) -> Padded:
    """Views that leave the first dimension where it is; the replay has refused those that move it."""
    return call.input.with_rows(call.run(call.input.rows))


def _slice(call: Call) -> Padded:
    start, end, step = (call.arguments[key] for key in ("start", "end", "step"))
    takes_all = end is None or (end.count is call.input.count if isinstance(end, Size) else end >= 2**62)
    if start not in (None, 0) or step != 1 or not takes_all:
        refuse(call.name, "along a dimension whose size depends on data")
    return call.input.with_rows(call.input.rows)


def _factory(call: Call) -> torch.Tensor:
    key = "size" if "size" in call.arguments else "end"
    size = pytree.tree_leaves(call.arguments[key])
    operands = {name: rows_of(value) for name, value in call.arguments.items()}
    first = size[0] if size and isinstance(size[0], Size) else None
    if first:
        operands[key] = [max(first.bound, 1), *size[1:]] if key == "size" else max(first.bound, 1)
    is_odd_range = operands.get("start", 0) != 0 or operands.get("step", 1) != 1
    if is_odd_range or any(isinstance(leaf, Size) for leaf in pytree.tree_leaves(operands)):
        refuse(call.name, "of values that depend on a size")
    rows = call.run(next(iter(operands.values())), **operands)
    return Padded.of(rows, first.count) if first else rows


def _loss(call: Call) -> Any:
    """The decomposition of this elementwise loss has no gradient at 0 and 1, where the operator has one."""
    operands = {key: value for key, value in call.arguments.items() if key != "reduction"}
    losses = elementwise(call.name, lambda **given: call.run(given["self"], **given, reduction=0), (), operands)
    if call.arguments["reduction"] == 0:
        return losses
    is_mean = call.arguments["reduction"] == 1
    return mean(losses, range(losses.rows.dim())) if is_mean else losses.filled(0).flatten().sum(0)


def mean(input: Padded, dims: Sequence[int], keepdim: bool = False) -> torch.Tensor:
    """The mean of the true rows, over `dims` that include 0."""
    wide = torch.promote_types(input.rows.dtype, torch.float32)
    total = input.filled(0).sum(list(dims), keepdim, dtype=wide)
    return (total / element_count(input, dims, wide)).to(input.rows.dtype)


def element_count(input: Padded, dims: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return input.count.to(dtype) * math.prod(input.rows.shape[dim] for dim in dims if dim != 0)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["view", "_unsafe_view", "_reshape_alias"], _view),
    **dict.fromkeys(["alias", "detach", "unsqueeze", "permute", "t"], _keeps_rows),
    **dict.fromkeys(["empty", "zeros", "ones", "full", "rand", "randn", "arange"], _factory),
    **dict.fromkeys(["new_empty", "new_zeros", "new_ones", "new_full"], _factory),
    **dict.fromkeys(["mm", "mv"], _layer("self")),
    **dict.fromkeys(["convolution", "native_group_norm"], _layer("input")),
    **dict.fromkeys(["max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"], _layer("self", rank=3)),
    "addmm": _addmm,
    "binary_cross_entropy": _loss,
    "bmm": _layer("self", "mat2"),
    "cat": lambda call: selection.cat(call.input),
    "constant_pad_nd": _pad,
    "embedding": _embedding,
    "expand": _expand,
    "index": _index,
    "index_select": _index_select,
    "native_layer_norm": _layer_norm,
    "slice": _slice,
    "sym_numel": lambda call: Size(call.input.count * call.input.rows[0].numel(), call.input.rows.numel()),
    "sym_size": lambda call: Size(call.input.count, len(call.input.rows)),
}
