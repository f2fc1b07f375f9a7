"""The names of TPU slices."""

import math
import re
from typing import NamedTuple

from torch_tpu_embed import _checks

# The slice of one host, for each generation.
_HOSTS = {"v4": (2, 2, 1), "v5e": (2, 2), "v5p": (2, 2, 1), "v6e": (2, 2)}
MAX_CHIPS = 1024


class Topology(NamedTuple):
    generation: str
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, name: object) -> "Topology":
        match = re.fullmatch(r"(\w+)(?::([1-9]\d{0,3}(?:x[1-9]\d{0,3}){1,2}))?", name) if type(name) is str else None
        if match and (host := _HOSTS.get(match[1])):
            shape = tuple(map(int, match[2].split("x"))) if match[2] else host
            whole_hosts = len(shape) == len(host) and not any(size % unit for size, unit in zip(shape, host))
            if whole_hosts and math.prod(shape) <= MAX_CHIPS:
                return cls(match[1], shape)
        raise ValueError(
            f"Unknown topology {_checks.show(name)}. Give a generation ({', '.join(_HOSTS)}), alone for one host of "
            f"four chips, or with a shape of whole hosts and at most {MAX_CHIPS} chips. Examples: 'v5p', 'v4:2x2x1', "
            "'v5p:2x2x2', 'v5p:4x4x8', 'v5e:2x4', 'v6e:4x4', 'v6e:16x16'."
        )

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.generation}:{'x'.join(map(str, self.shape))}"
