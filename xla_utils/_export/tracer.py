"""Replaying a functional graph on lazy tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from xla_utils import _xla
from xla_utils._export.lowerings import LOWERINGS
from xla_utils._graph import named_arguments, op_name, retarget
from xla_utils._lowerings.operators import integer_divisor, run_aten


class Tracer(fx.Interpreter):
    """XLA cannot raise, so asserts and checks of indices become further results, one for each of `messages`."""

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
        return [value for value, spec in zip(values, specs) if spec.kind == OutputKind.USER_OUTPUT] + self._conditions

    def run_node(self, node: fx.Node) -> Any:
        retarget(node, self._device)
        name = op_name(node)
        if isinstance(node.target, torch._ops.OpOverload) and name:
            return self._run_aten(node, node.target, name)
        reads = _xla.host_reads()
        value = super().run_node(node)
        if node.op == "call_function" and name != "getitem" and _xla.host_reads() != reads:
            raise ValueError(
                f"{node.target} is not capturable: it runs on the host, so every call would get the example's "
                "result; feed that result instead"
            )
        if name == "getitem" and getattr(value, "dtype", None) == torch.int64:
            return value + 0  # used as an index, the bare output of a sort aborts torch-xla
        return value

    def _run_aten(self, node: fx.Node, op: torch._ops.OpOverload, name: str) -> Any:
        if name == "_assert_tensor_metadata":  # settled by the signature
            return None
        arguments = named_arguments(op, *self.fetch_args_kwargs_from_env(node))
        if name == "_assert_async":
            return self._require(arguments["self"] != 0, arguments.get("assert_msg", "an assert failed"))
        self._check_indices(node, name, arguments)
        if (divisor := integer_divisor(op, arguments, _dtype_of(node))) is not None:
            self._require(divisor != 0, f"ZeroDivisionError: {node.name} divides integers by 0")
        return LOWERINGS[name](**arguments) if name in LOWERINGS else run_aten(op, arguments, _dtype_of(node))

    def _check_indices(self, node: fx.Node, name: str, arguments: dict[str, Any]) -> None:
        """XLA would read some other row for an index that is out of range, or skip the write."""
        if name == "embedding":
            self._require_in_range(node, arguments["indices"], 0, len(arguments["weight"]))
        elif name.startswith("_embedding_bag"):
            self._check_bags(node, **arguments)
        elif name in ("index", "index_put"):
            for index, size in zip(arguments["indices"], arguments["self"].shape):
                if index is not None and index.dtype != torch.bool:
                    self._require_in_range(node, index, -size, size)
        elif isinstance(arguments.get("index"), torch.Tensor) and "dim" in arguments and arguments["self"].dim():
            size = arguments["self"].shape[arguments["dim"]]
            self._require_in_range(node, arguments["index"], -size if name == "index_fill" else 0, size)
        elif name == "masked_scatter":
            mask, size = torch.broadcast_tensors(arguments["mask"], arguments["self"])[0], arguments["source"].numel()
            message = f"the mask of {node.name} selects more elements than its source has, {size}"
            self._require(mask.flatten().long().sum(0) <= size, message)
        elif name == "repeat_interleave":
            repeats, total = arguments["repeats"], arguments["output_size"]
            message = f"the repeats of {node.name} must not be negative, and must sum to {total}"
            self._require((repeats >= 0) & (repeats.sum(0) == total), message)

    def _check_bags(self, node: fx.Node, weight: Any, indices: Any, offsets: Any, **options: Any) -> None:
        if not len(offsets):
            return
        ends = torch.cat([offsets[1:], offsets.new_full((1,), len(indices))])
        message = f"the offsets of {node.name} must start at 0, never fall, and not pass {len(indices)}"
        self._require((offsets <= ends) & (offsets[0] == 0), message)
        if options["include_last_offset"]:  # ids after the last bag are not read
            indices = indices.masked_fill(torch.arange(len(indices), device=self._device) >= offsets[-1], 0)
        self._require_in_range(node, indices, 0, len(weight))

    def _require_in_range(self, node: fx.Node, index: torch.Tensor, low: int, high: int) -> None:
        message = f"an index of {node.name} is out of range: it must be in [{low}, {high})"
        self._require((index >= low) & (index < high), message)

    def _require(self, condition: torch.Tensor, message: str) -> None:
        self._conditions.append(condition.all())
        self.messages.append(message)


def _dtype_of(node: fx.Node) -> torch.dtype | None:
    """The dtype that PyTorch gives a node's value. torch-xla promotes by other rules."""
    return getattr(node.meta.get("val"), "dtype", None)
