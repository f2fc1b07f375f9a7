"""Reads the text of an optimized HLO module, from the TPU compiler or from XLA's for the CPU."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?(\S+) = (.*?[)}\]]) ([a-z][a-z-]*)\(", re.MULTILINE)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_ON_CHIP = re.compile(r"S\([13]\)")
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")

# These name, pass on or write into an array. What a fusion, call or loop does is listed in its own computation.
_BUILDS_NOTHING = frozenset(
    {"parameter", "bitcast", "tuple", "get-tuple-element", "fusion", "call", "while", "conditional"}
    | {"scatter", "dynamic-update-slice", "custom-call", "async-start", "async-done", "call-start", "call-done"}
    | {"copy-done", "slice-start", "slice-done"}
)


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str

    def arrays(self) -> list[tuple[int, int]]:
        """The elements, and bytes per element, of each array in the result."""
        return [
            (math.prod(map(int, filter(None, sizes.split(",")))), int(bits or 8) // 8)
            for bits, sizes in _ARRAY.findall(self.shape)
        ]

    @property
    def builds(self) -> bool:
        """A TPU may stage a small array in its on-chip memory, which is not a copy in main memory."""
        is_staging = self.opcode == "copy-start" and _ON_CHIP.search(self.shape)
        return self.opcode not in _BUILDS_NOTHING and not is_staging

    def __str__(self) -> str:
        return f"{self.name} = {self.shape} {self.opcode}"


def instructions(hlo: str) -> Iterator[Instruction]:
    return (Instruction(*match.groups()) for match in _INSTRUCTION.finditer(hlo))


def arrays_built(hlo: str, is_table_sized: Callable[[int], bool]) -> list[str]:
    """The instructions that build, copy or lay out anew an array whose number of elements `is_table_sized`."""
    return [
        str(instruction)
        for instruction in instructions(hlo)
        if instruction.builds and any(is_table_sized(elements) for elements, _ in instruction.arrays())
    ]


def collective_bytes(hlo: str) -> dict[str, int]:
    """The bytes in the results of each kind of collective, on one chip."""
    totals: dict[str, int] = {}
    for instruction in instructions(hlo):
        if (kind := instruction.opcode.removesuffix("-done")) in _COLLECTIVES:
            totals[kind] = totals.get(kind, 0) + sum(elements * size for elements, size in instruction.arrays())
    return totals
