"""From a pruned graph to a program."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from xla_utils import _xla
from xla_utils._graph import argument, copy_weights, op_name, retarget
from xla_utils._prune.prune import check_input, label_of

aten = torch.ops.aten
_HOST = torch.device("cpu")


class Input(NamedTuple):
    label: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Program:
    """A lowered graph with all that it needs to run.

    Parameter `i` of the code is entry `parameters[i]` of the inputs followed by the weights. The code returns
    the fetches, then one boolean per entry of `asserts`: the message to raise if it is false.
    """

    stablehlo: bytes
    hlo: bytes  # the same code in the unstable format of `torch_xla_version`
    torch_xla_version: str
    inputs: list[Input]
    weights: dict[str, torch.Tensor]
    parameters: list[int]
    asserts: list[str]


def capture(pruned: fx.GraphModule, example_inputs: Sequence[torch.Tensor]) -> Program:
    inputs = _describe_inputs(pruned, example_inputs)
    device = _xla.default_device()
    examples = [example.detach().to(_HOST, copy=True) for example in example_inputs]
    program = _functionalize(pruned, examples)
    state = {**program.state_dict, **program.constants}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT]
    weights = {str(spec.target): state[str(spec.target)].detach() for spec in specs}

    tracer = _Tracer(program, device)
    lowered = _xla.lower(
        lambda *tensors: tracer.trace(tensors[: len(examples)], tensors[len(examples) :]),
        _xla.upload([*examples, *weights.values()], device),
    )
    named = [*weights.items(), *((f"<constant {i}>", c.cpu()) for i, c in enumerate(lowered.constants))]
    used = sorted(source for source in lowered.parameters if source >= len(inputs))
    renumbered = {source: len(inputs) + rank for rank, source in enumerate(used)}
    return Program(
        stablehlo=_xla.stablehlo_of(lowered),
        hlo=lowered.hlo,
        torch_xla_version=_xla.version(),
        inputs=inputs,
        weights=dict(named[source - len(inputs)] for source in used),
        parameters=[renumbered.get(source, source) for source in lowered.parameters],
        asserts=tracer.messages,
    )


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


def _functionalize(pruned: fx.GraphModule, examples: list[torch.Tensor]) -> torch.export.ExportedProgram:
    """The graph in core ATen operators, with static shapes and no side effects."""
    module = copy_weights(pruned, lambda tensor: _HOST)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                retarget(node, _HOST)
                if node.target is torch._assert:
                    node.target = _assert_without_reading
            part.recompile()
    decompositions = torch.export.default_decompositions()
    with torch.no_grad():
        program = torch.export.export(module, tuple(examples), strict=False).run_decompositions(decompositions)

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
    return program


def _assert_without_reading(condition: Any, message: str) -> None:
    if isinstance(condition, torch.Tensor):
        torch._assert_async(condition, message)
    else:
        torch._assert(condition, message)


class _Tracer(fx.Interpreter):
    """Replays a functional graph on lazy tensors. XLA cannot raise, so asserts become further results."""

    def __init__(self, program: torch.export.ExportedProgram, device: torch.device) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self.messages: list[str] = []
        self._conditions: list[torch.Tensor] = []
        self._signature = program.graph_signature
        self._device = device

    def trace(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = self.run(*weights, *inputs, enable_io_processing=False)
        specs = self._signature.output_specs
        fetches = [value for value, spec in zip(values, specs) if spec.kind == OutputKind.USER_OUTPUT]
        for fetch in fetches:
            if not isinstance(fetch, torch.Tensor):
                raise ValueError(f"only tensors can be exported, but one of the fetches is {fetch!r}")
        return fetches + self._conditions

    def run_node(self, node: fx.Node) -> Any:
        retarget(node, self._device)
        name = op_name(node)
        if name == "_assert_tensor_metadata":  # settled by the signature
            return None
        args, _ = self.fetch_args_kwargs_from_env(node)
        if name == "_assert_async":
            return self._require(args[0] != 0, argument(node, 1, "assert_msg", "an assert failed"))
        # XLA would read some other row for an index that is out of range.
        if name == "embedding":
            self._require_in_range(node, args[1], 0, args[0].shape[0])
        elif name in ("index_select", "gather") and args[0].dim():
            self._require_in_range(node, args[2], 0, args[0].shape[args[1]])
        elif name == "index":
            for index, size in zip(args[1], args[0].shape):
                if index is not None:
                    self._require_in_range(node, index, -size, size)
        elif node.target in (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default):
            _spell_out_dims(node, args[0].dim())
        value = super().run_node(node)
        if name == "getitem" and getattr(value, "dtype", None) == torch.int64:
            return value + 0  # used as an index, the bare output of a sort aborts torch-xla
        return value

    def _require_in_range(self, node: fx.Node, index: torch.Tensor, low: int, high: int) -> None:
        message = f"an index of {node.name} is out of range: it must be in [{low}, {high})"
        self._require((index >= low) & (index < high), message)

    def _require(self, condition: torch.Tensor, message: str) -> None:
        self._conditions.append(condition.all())
        self.messages.append(message)


def _spell_out_dims(node: fx.Node, rank: int) -> None:
    """To PyTorch an empty list of dims means all of them; to torch-xla it means none."""
    if not argument(node, 1, "dim"):
        node.args = (node.args[0], list(range(rank)), *node.args[2:])
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != "dim"}
