"""Checkpoints that resume only the run that wrote them."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

import torch_tpu_embed as te
from training.errors import UserError
from training.rows import Rows

_FORMAT = 1


class Position(NamedTuple):
    step: int
    digest: str  # of every sample up to and including this step's


def positions(batches: Iterable[Rows]) -> Iterator[tuple[Position, Rows]]:
    digest = hashlib.sha256()
    for step, rows in enumerate(batches, 1):
        for name in sorted(rows):
            digest.update(rows[name].tobytes())
        yield Position(step, digest.hexdigest()), rows


def saved_shapes(folder: str) -> dict[str, tuple[int, ...]]:
    """The shapes in a checkpoint, by key. There are none if it cannot be read, which a load then reports."""
    try:
        return te.describe(folder).shapes
    except Exception:
        return {}


@dataclass(frozen=True)
class Checkpoints:
    """A resumed run ends where an unbroken one with the same command would, or it is refused.

    Attributes:
        folder: Where the newest checkpoint is kept.
        every: The number of steps between saves.
        flags: The flags that shape training, by name. Those that only choose the data need not be here, since
            the samples themselves are compared.
    """

    folder: str
    every: int
    flags: dict[str, object]

    def save(self, model: nn.Module, dense: Optimizer, position: Position) -> None:
        extra = {"format": _FORMAT, "flags": self.flags, "position": tuple(position), "dense": dense.state_dict()}
        try:
            te.save(model, self.folder, extra)  # the tables' slots and rates are part of the model
        except (OSError, RuntimeError) as error:  # the second is another rank's failure
            raise UserError(f"Cannot save to {self.folder}: {error}") from error
        print(f"Saved step {position.step} to {self.folder}.")

    def resume(self, model: nn.Module, dense: Optimizer, stream: Iterator[tuple[Position, Rows]]) -> None:
        """Loads the checkpoint, if there is one, and moves `stream` past the batches that it has seen."""
        try:
            extra = te.load(model, self.folder)
        except FileNotFoundError:
            return
        except (OSError, ImportError, RuntimeError) as error:
            raise UserError(f"Cannot read {self.folder}: {error}") from error
        except ValueError as error:
            raise self._refusal(str(error).rstrip(".")) from error
        if not isinstance(extra, dict) or extra.get("format") != _FORMAT:
            raise self._refusal("another program, or a later release of this one, wrote it")
        for name, value in extra["flags"].items():
            if self.flags.get(name) != value:
                raise self._refusal(f"it was trained with --{name}={value}, not {self.flags.get(name)}")
        saved = Position(*extra["position"])
        print(f"Resuming after step {saved.step}, once the samples up to there are read and compared.")
        reached, _ = next(islice(stream, saved.step - 1, None), (None, None))
        if reached is None:
            raise self._refusal(f"it is at step {saved.step}, and this run would end before that")
        if reached != saved:
            raise self._refusal(f"its {saved.step} steps were trained on other samples than these flags give")
        dense.load_state_dict(extra["dense"])

    def _refusal(self, reason: str) -> UserError:
        return UserError(
            f"Cannot resume from {self.folder}: {reason}. Use the flags and data of the run that wrote it, or "
            "another --checkpoint_dir."
        )
