"""The callable that serves an exported graph."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from xla_utils import _xla
from xla_utils._export import bundle
from xla_utils._export.capture import Program, capture
from xla_utils._graph import Traced
from xla_utils._prune.config import Config
from xla_utils._prune.prune import check_input, prune


def export_stablehlo(graph_module: Traced, config: Config, example_inputs: Sequence[torch.Tensor]) -> "Exported":
    """Prune a graph and lower it to StableHLO, with a copy of the weights that it uses.

    `example_inputs` are the arguments of the pruned graph: the feeds, then the original inputs that it still
    needs. They fix the shapes and dtypes. A graph that updates a buffer, draws random numbers or has a size
    that depends on data is refused.
    """
    return Exported(capture(prune(graph_module, config), example_inputs))


class Exported:
    """A StableHLO program and its weights. Get one from `export_stablehlo` or `Exported.load`."""

    def __init__(self, program: Program) -> None:
        self._program = program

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

        values = [*map(self._on_device, inputs), *self._weights]
        results = self._run([values[source] for source in program.parameters])
        _xla.compute(results)
        fetch_count = len(results) - len(program.asserts)
        for holds, message in zip(results[fetch_count:], program.asserts):
            if not holds.cpu():
                raise RuntimeError(message)
        return tuple(result.to(inputs[0].device if inputs else "cpu") for result in results[:fetch_count])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to the folder `path`, new or existing. A failed save leaves the earlier bundle whole."""
        bundle.write(self._program, Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Exported":
        """Read what `save` wrote. A damaged bundle, or one in a newer format, is a `ValueError`."""
        return cls(bundle.read(Path(path)))

    def _on_device(self, value: torch.Tensor) -> torch.Tensor:
        device = _xla.default_device()
        return value.detach() if value.device == device else _xla.upload([value.detach().cpu()], device)[0]

    @functools.cached_property
    def _weights(self) -> list[torch.Tensor]:
        return [self._on_device(weight) for weight in self._program.weights.values()]

    @functools.cached_property
    def _run(self) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
        # torch-xla caches what it compiles from HLO, but only StableHLO is portable between its releases.
        program = self._program
        if program.torch_xla_version == _xla.version() and program.parameters:
            return _xla.hlo_operator(program.hlo)
        return functools.partial(_xla.run_stablehlo, program.stablehlo)
