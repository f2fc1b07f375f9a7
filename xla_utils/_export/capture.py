"""From a pruned graph to a program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode

from xla_utils import _xla
from xla_utils._effects import Effects
from xla_utils._export import batching
from xla_utils._export.program import Code, Input, Program
from xla_utils._export.tracer import Tracer
from xla_utils._fixed_sizes import warn_of_other_sizes
from xla_utils._graph import retarget
from xla_utils._lowerings.operators import LOWERINGS
from xla_utils._prune.prune import check_input, label_of
from xla_utils._rebuilt import copy_weights

_HOST = torch.device("cpu")


def capture(pruned: fx.GraphModule, example_inputs: Sequence[torch.Tensor], batch_sizes: list[int] | None) -> Program:
    inputs = _describe_inputs(pruned, example_inputs)
    examples = [example.detach().to(_HOST, copy=True) for example in example_inputs]
    module, weights = _on_host(pruned), _Weights()
    if batch_sizes is None:
        warn_of_other_sizes(pruned.graph, examples, stacklevel=4)
        codes = [_lower(_functionalize(module, examples), examples, weights, None)]
        return Program(_xla.version(), inputs, weights.by_name, codes)

    def examples_of(size: int) -> list[torch.Tensor]:
        return [batching.resized(example, size).clone() for example in examples]

    batching.sample_count(inputs, examples)
    if fixed := batching.traced_batch_size(pruned):
        traced_sizes = [fixed]
    else:  # it takes two sizes to tell the batch axis from another of the same length
        traced_sizes = batch_sizes if len(batch_sizes) > 1 else [batch_sizes[0], batch_sizes[0] + 1]
    warn_of_other_sizes(pruned.graph, examples_of(traced_sizes[0]), stacklevel=4)
    programs = {size: _functionalize(module, examples_of(size)) for size in traced_sizes}
    batching.refuse_offsets(programs[traced_sizes[0]])
    batching.require_batch_axis({size: _fetches(program) for size, program in programs.items()})
    if fixed:
        batching.require_sample_order(module, examples_of(fixed))
    codes = [_lower(programs[fixed or size], examples_of(size), weights, size, fixed) for size in batch_sizes]
    inputs = [entry._replace(shape=(None, *entry.shape[1:])) for entry in inputs]
    return Program(_xla.version(), inputs, weights.by_name, codes)


class _Weights:
    """The weights that any code uses, each once."""

    def __init__(self) -> None:
        self.by_name: dict[str, torch.Tensor] = {}

    def position(self, name: str, weight: torch.Tensor) -> int:
        """Where a weight is, after adding it if it is new. A constant may differ between batch sizes."""
        while not _is_same(self.by_name.setdefault(name, weight), weight):
            name += "'"
        return list(self.by_name).index(name)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and (a is b or a.is_set_to(b) or torch.equal(a, b))


def _lower(
    program: ExportedProgram,
    examples: list[torch.Tensor],
    weights: _Weights,
    batch_size: int | None,
    traced_size: int | None = None,
) -> Code:
    """Lower a program for `examples`. One that was traced at another batch size is mapped over groups of that."""
    device, count = _xla.default_device(), len(examples)
    state = {**program.state_dict, **program.constants}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT]
    named = [(str(spec.target), state[str(spec.target)].detach()) for spec in specs]
    tracer = Tracer(program, device)

    def trace(*tensors: torch.Tensor) -> list[torch.Tensor]:
        if traced_size is None or traced_size == batch_size:
            return tracer.trace(tensors[:count], tensors[count:])
        return batching.in_groups(lambda group: tracer.trace(group, tensors[count:]), tensors[:count], traced_size)

    lowered = _xla.lower(trace, _xla.upload([*examples, *(weight for _, weight in named)], device))
    named += [(f"<constant {i}>", constant.cpu()) for i, constant in enumerate(lowered.constants)]
    used = sorted(source for source in lowered.parameters if source >= count)
    renumbered = {source: count + weights.position(*named[source - count]) for source in used}
    parameters = [renumbered.get(source, source) for source in lowered.parameters]
    return Code(batch_size, _xla.stablehlo_of(lowered), lowered.hlo, parameters, tracer.messages)


def _describe_inputs(pruned: fx.GraphModule, examples: Sequence[torch.Tensor]) -> list[Input]:
    labels = [label_of(node) for node in pruned.graph.find_nodes(op="placeholder")]
    if not isinstance(examples, tuple | list) or len(examples) != len(labels):
        got = len(examples) if isinstance(examples, tuple | list) else f"a {type(examples).__name__}"
        raise ValueError(
            f"example_inputs must be a tuple with one tensor for each of {labels}: the feeds, then the "
            f"inputs that the pruned graph still needs; got {got}"
        )
    for label, example in zip(labels, examples):
        check_input(example, label, None, None)
    return [Input(label, tuple(example.shape), example.dtype) for label, example in zip(labels, examples)]


def _on_host(pruned: fx.GraphModule) -> fx.GraphModule:
    """A copy that torch.export can trace, with weights of its own."""
    module = copy_weights(pruned, lambda tensor: _HOST)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                retarget(node, _HOST)
                if node.target is torch._assert:
                    node.target = _assert_without_reading
            part.recompile()
    return module


def _functionalize(module: fx.GraphModule, examples: list[torch.Tensor]) -> ExportedProgram:
    """The graph in core ATen operators, with static shapes and no side effects."""
    decompositions = torch.export.default_decompositions()
    # A decomposition may round otherwise than its operator, or let a negative index wrap where the operator raises.
    for packet in (getattr(torch.ops.aten, name) for name in ("index_add", *LOWERINGS)):
        for overload in packet.overloads():
            decompositions.pop(getattr(packet, overload), None)
    with torch.no_grad():
        with _TrueStateShapes():
            program = torch.export.export(module, tuple(examples), strict=False)
        _ignore_strides(program.graph_module)
        program = program.run_decompositions(decompositions)

    for spec in program.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise ValueError(
                f"the graph updates {spec.target}, but an exported program keeps no state; "
                "call model.eval() before tracing"
            )
    for node in program.graph.nodes:
        if node.meta.get("unbacked_bindings"):
            raise ValueError(
                f"{node.target} is not capturable: its result, or its size, must be read on the host; "
                "feed that result instead"
            )
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise ValueError(
                f"{node.target} is random, and would draw the same numbers on every call; "
                "call model.eval() before tracing, or feed its result"
            )
    for fetch in _fetches(program):
        if not isinstance(fetch, torch.Tensor):
            raise ValueError(f"only tensors can be exported, but one of the fetches is {fetch!r}")
    return program


class _TrueStateShapes(TorchFunctionMode):
    """PyTorch's decomposition of an LSTM gives its final states a further axis, which the operator does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if func not in (torch.lstm, torch.ops.aten.lstm.input) or isinstance(args[1], torch.Tensor):
            return results
        output, *states = results
        return output, *(state.reshape(initial.shape) for state, initial in zip(states, args[1]))


def _ignore_strides(module: fx.GraphModule) -> None:
    """Attention has other strides once decomposed, and torch.export has dropped each `contiguous` that did nothing."""
    effects = Effects(module)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        if not effects.writers_after(node, effects.result[node]):
            node.target = torch.ops.aten.reshape.default
    module.recompile()


def _fetches(program: ExportedProgram) -> list[Any]:
    """What the program returns, as tensors without data."""
    values = fx.map_arg(program.graph.output_node().args[0], lambda node: node.meta.get("val"))
    specs = program.graph_signature.output_specs
    return [value for value, spec in zip(values, specs) if spec.kind == OutputKind.USER_OUTPUT]


def _assert_without_reading(condition: Any, message: str) -> None:
    if isinstance(condition, torch.Tensor):
        torch._assert_async(condition, message)
    else:
        torch._assert(condition, message)
