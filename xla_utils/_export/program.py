"""What a bundle holds."""

import dataclasses
from typing import NamedTuple

import torch


class Input(NamedTuple):
    label: str
    shape: tuple[int | None, ...]  # None stands for the batch axis
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Code:
    """The graph, lowered for one shape of its inputs.

    Parameter `i` is entry `parameters[i]` of the program's inputs followed by its weights. The code returns the
    fetches, then one boolean per entry of `asserts`: the message to raise if it is false.
    """

    batch_size: int | None
    stablehlo: bytes
    hlo: bytes  # the same code in the unstable format of the program's `torch_xla_version`
    parameters: list[int]
    asserts: list[str]


@dataclasses.dataclass(frozen=True)
class Program:
    """A lowered graph with all that it needs to run. It has one code, or one for each batch size, ascending."""

    torch_xla_version: str
    inputs: list[Input]
    weights: dict[str, torch.Tensor]
    codes: list[Code]

    @property
    def batch_sizes(self) -> list[int]:
        return [code.batch_size for code in self.codes if code.batch_size is not None]
