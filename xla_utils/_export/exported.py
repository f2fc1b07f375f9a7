"""The callable that serves an exported graph."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from xla_utils import _xla
from xla_utils._export import batching, bundle
from xla_utils._export.capture import capture
from xla_utils._export.program import Code, Program
from xla_utils._graph import Traced
from xla_utils._prune.config import Config
from xla_utils._prune.prune import check_input, prune


def export_stablehlo(
    graph_module: Traced,
    config: Config,
    example_inputs: Sequence[torch.Tensor],
    batch_sizes: Sequence[int] | None = None,
) -> "Exported":
    """Prune a graph and lower it to StableHLO, with a copy of the weights that it uses.

    A graph that updates a buffer, draws random numbers, has a size that depends on data or runs an operator on
    the host is refused.

    Args:
        graph_module: A graph from `torch.fx.symbolic_trace` or `torch.export.export`.
        config: The feeds and fetches.
        example_inputs: The arguments of the pruned graph: the feeds, then the original inputs that it still
            needs. They fix the shapes and dtypes.
        batch_sizes: The sizes of the inputs' first axis to lower the graph for. A call is padded to the next
            of them by repeating its last sample, and a larger one runs in pieces. Passing this says that
            samples are independent. Every input and result must have that axis.

    Example:
        >>> import xla_utils as xu
        >>> graph = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(4, 1)))
        >>> config = xu.Config(fetches=[xu.Fetch("output")])
        >>> program = export_stablehlo(graph, config, (torch.ones(2, 4),), batch_sizes=[1, 8])
        >>> program(torch.ones(11, 4))[0].shape
        torch.Size([11, 1])
    """
    sizes = None if batch_sizes is None else batching.parse_sizes(batch_sizes)
    return Exported(capture(prune(graph_module, config), example_inputs, sizes))


class Exported:
    """A StableHLO program and its weights. Get one from `export_stablehlo` or `Exported.load`.

    Call it with the arguments of the pruned graph, for a tuple of the fetches.

    Example:
        >>> import tempfile, xla_utils as xu
        >>> graph, x = torch.fx.symbolic_trace(lambda x: x * 2), torch.ones(2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     export_stablehlo(graph, xu.Config(fetches=[xu.Fetch("output")]), (x,)).save(folder)
        ...     Exported.load(folder)(x)
        (tensor([2., 2.]),)
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._runners: dict[int | None, Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]] = {}

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run on the default XLA device, and return the fetches on the device of the first input.

        A wrong shape or dtype is a `ValueError`. A failed assert, or a lookup out of range, is a
        `RuntimeError`. The inputs are never changed, and the results have no gradient.
        """
        program = self._program
        if len(inputs) != len(program.inputs):
            labels = [expected.label for expected in program.inputs]
            raise ValueError(f"expected one input for each of {labels}, got {len(inputs)}")
        for value, expected in zip(inputs, program.inputs):
            check_input(value, *expected)

        results = self._run_batch(inputs) if program.batch_sizes else self._run(program.codes[0], inputs)
        return tuple(result.to(inputs[0].device if inputs else "cpu") for result in results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to the folder `path`, new or existing. A failed save leaves the earlier bundle whole."""
        bundle.write(self._program, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Exported":
        """Read what `save` wrote. A damaged bundle, or one in a newer format, is a `ValueError`."""
        return cls(bundle.read(Path(path)))

    def _run_batch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Samples are padded and trimmed on the host, since on the device that would compile for each count."""
        count, sizes = batching.sample_count(self._program.inputs, inputs), self._program.batch_sizes
        codes = dict(zip(sizes, self._program.codes))
        if count in codes:
            return self._run(codes[count], inputs)
        pieces = []
        for piece in zip(*(value.detach().cpu().split(sizes[-1]) for value in inputs)):
            size = min(size for size in sizes if size >= len(piece[0]))
            results = self._run(codes[size], [batching.resized(value, size) for value in piece])
            pieces.append([result.cpu()[: len(piece[0])] for result in results])
        return [torch.cat(results) for results in zip(*pieces)]

    def _run(self, code: Code, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values = [*map(self._on_device, inputs), *self._weights]
        results = self._runner(code)([values[source] for source in code.parameters])
        _xla.compute(results)
        fetch_count = len(results) - len(code.asserts)
        for holds, message in zip(results[fetch_count:], code.asserts):
            if not holds.cpu():
                raise RuntimeError(message)
        return results[:fetch_count]

    def _on_device(self, value: torch.Tensor) -> torch.Tensor:
        device = _xla.default_device()
        return value.detach() if value.device == device else _xla.upload([value.detach().cpu()], device)[0]

    @functools.cached_property
    def _weights(self) -> list[torch.Tensor]:
        return [self._on_device(weight) for weight in self._program.weights.values()]

    def _runner(self, code: Code) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
        # torch-xla caches what it compiles from HLO, but only StableHLO is portable between its releases.
        if self._program.torch_xla_version != _xla.version() or not code.parameters:
            return functools.partial(_xla.run_stablehlo, code.stablehlo)
        if code.batch_size not in self._runners:
            self._runners[code.batch_size] = _xla.hlo_operator(code.hlo)
        return self._runners[code.batch_size]
