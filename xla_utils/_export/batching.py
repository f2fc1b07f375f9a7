"""One graph at several batch sizes: what it must be like, and how a batch is fitted to a size."""

import numbers
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import fx

from xla_utils._export.program import Input
from xla_utils._fixed_sizes import fixed_sizes
from xla_utils._graph import named_arguments, op_name

MAX_BATCH_SIZES = 64
MAX_BATCH_SIZE = 2**24
_OFFSETS = {"_embedding_bag": "offsets", "_embedding_bag_forward_only": "offsets", "searchsorted": "sorted_sequence"}


def parse_sizes(batch_sizes: Iterable[int]) -> list[int]:
    sizes = batch_sizes if isinstance(batch_sizes, list | tuple | range | set) else ()
    if not 0 < len(sizes) <= MAX_BATCH_SIZES or not all(map(_is_size, sizes)):
        raise ValueError(
            f"batch_sizes must list 1 to {MAX_BATCH_SIZES} integers from 1 to {MAX_BATCH_SIZE}, such as [1, 8, 64]; "
            f"got {repr(batch_sizes)[:200]}"
        )
    return sorted({int(size) for size in sizes})


def _is_size(size: object) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and 0 < int(size) <= MAX_BATCH_SIZE


def sample_count(inputs: Sequence[Input], values: Sequence[torch.Tensor]) -> int:
    """The size of the first axis, which all inputs must share."""
    counts = {value.shape[:1] for value in values}
    if len(counts) != 1 or counts & {(), (0,)}:
        shapes = ", ".join(f"{expected.label!r} is {list(value.shape)}" for expected, value in zip(inputs, values))
        raise ValueError(
            "with batch_sizes, every input must have the same samples, at least one, along its first axis, but "
            f"{shapes or 'there is no input'}; in place of offsets, pass bags as a padded matrix"
        )
    return len(values[0])


def resized(batch: torch.Tensor, size: int) -> torch.Tensor:
    """The first `size` samples, with the last one repeated if there are too few."""
    if size <= len(batch):
        return batch[:size]
    return torch.cat([batch, batch[-1:].expand(size - len(batch), *batch.shape[1:])])


def traced_batch_size(pruned: fx.GraphModule) -> int | None:
    """The batch size that torch.export fixed, if the graph may hold it as a number, as in `view(8, -1)`."""
    inputs = (node for node in pruned.graph.find_nodes(op="placeholder") if getattr(node.meta.get("val"), "shape", ()))
    return next((fixed_sizes(node).get(0) for node in inputs), None)


def in_groups(
    function: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]], inputs: Sequence[torch.Tensor], group: int
) -> list[torch.Tensor]:
    """Map a function of `group` samples over a batch. It returns values with that axis, then scalar conditions."""
    size = len(inputs[0])
    count = -(-size // group)
    grouped = [resized(batch, count * group).reshape(count, group, *batch.shape[1:]) for batch in inputs]
    results = torch.vmap(function)(grouped)
    return [result.flatten(0, 1)[:size] if result.dim() > 1 else result.all() for result in results]


def require_batch_axis(fetches: dict[int, list[torch.Tensor]]) -> None:
    """Refuse results that cannot be trimmed, given what the graph returns at some batch sizes."""
    for position, results in enumerate(zip(*fetches.values())):
        shapes = {size: result.shape for size, result in zip(fetches, results)}
        tails = {shape[1:] for shape in shapes.values()}
        if len(tails) > 1 or any(shape[:1] != (size,) for size, shape in shapes.items()):
            seen = " and ".join(f"{list(shape)} for a batch of {size}" for size, shape in shapes.items())
            raise ValueError(
                f"with batch_sizes, every result must have the batch as its first axis and no other, but result "
                f"{position} is {seen}; fetch a value from before the samples are combined"
            )


def require_sample_order(module: fx.GraphModule, examples: list[torch.Tensor]) -> None:
    """At one batch size, another axis may have the batch's length. Only the batch axis follows the samples' order."""
    try:
        with torch.no_grad():
            results = module(*(example.clone() for example in examples))
            rolled = module(*(example.roll(1, 0) for example in examples))
    except (IndexError, RuntimeError) as error:
        raise ValueError(
            f"with batch_sizes, this graph must run on example_inputs, but it raised: {error}; pass a real batch"
        ) from error
    for position, (result, other) in enumerate(zip(results, rolled)):
        # Rounding may depend on a sample's position, and break a few ties the other way.
        if torch.isclose(result.roll(1, 0), other, rtol=0.02, atol=1e-5, equal_nan=True).float().mean() < 0.9:
            raise ValueError(
                f"with batch_sizes, every result must have the batch as its first axis, but the rows of result "
                f"{position}, which is {list(result.shape)}, do not follow the order of the samples; "
                "fetch a value that has a row for each sample"
            )


def refuse_offsets(program: torch.export.ExportedProgram) -> None:
    """An example with one id in each bag makes offsets look like a batch, so look at how inputs are used."""
    from_inputs: set[fx.Node] = set()
    for node in program.graph.nodes:
        if node.name in program.graph_signature.user_inputs or not from_inputs.isdisjoint(node.all_input_nodes):
            from_inputs.add(node)
        if key := _OFFSETS.get(op_name(node)):
            offsets = named_arguments(node.target, node.args, node.kwargs)[key]
            if offsets in from_inputs and offsets.meta["val"].dim() == 1:
                raise ValueError(
                    f"with batch_sizes, samples must be independent, but {node.name} reads an input as offsets; "
                    "pass bags as a padded matrix, or export without batch_sizes"
                )
