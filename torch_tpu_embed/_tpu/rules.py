"""Takes a table's rule to `preflight`'s child process, without a pickle."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _rules
from torch_tpu_embed._rules import CustomRule, Formula, Rule
from torch_tpu_embed._rules.trace import sample_operands


class RuleWriter:
    """Describes rules as JSON values. A user's function goes into `folder`, as a program from `torch.export`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._exported: list[tuple[Formula, int]] = []  # Tables that stack here share a file, and so stack there.

    def describe(self, rule: Rule, dim: int) -> tuple[str, dict[str, Any]]:
        name = type(rule).__name__
        if getattr(_rules, name, None) is not type(rule):
            raise ValueError(
                f"preflight takes the rules of torch_tpu_embed, not the subclass {name}. Use its base class."
            )
        arguments = {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}
        if callable(rule.learning_rate):  # Rates reach the device as data, so any number gives the same program.
            arguments["learning_rate"] = 1.0
        if isinstance(rule, CustomRule):
            if (key := (Formula.of(rule), dim)) not in self._exported:
                _export(rule, dim, _file(self._folder, len(self._exported)))
                self._exported.append(key)
            arguments["step"] = self._exported.index(key)
        return name, arguments


def rebuild(folder: Path, name: str, arguments: dict[str, Any]) -> Rule:
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    if "step" in arguments:
        arguments["step"] = _imported(_file(folder, arguments["step"]))
    return getattr(_rules, name)(**arguments)


def _file(folder: Path, number: int) -> Path:
    return folder / f"rule{number:d}.pt2"


class _Step(nn.Module):
    def __init__(self, rule: CustomRule) -> None:
        super().__init__()
        self._rule = rule

    def forward(self, operands: list[Tensor]) -> list[Tensor]:
        gradient, rows, *slots, rate = operands
        rows, new_slots = self._rule.step(rows, dict(zip(self._rule.slots, slots)), gradient, rate)
        return [rows, *(new_slots[name] for name in self._rule.slots)]


def _export(rule: CustomRule, dim: int, path: Path) -> None:
    operands = sample_operands(Formula.of(rule), 3, dim)
    shapes = [[{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.AUTO} for _ in operands]]
    try:
        torch.export.save(torch.export.export(_Step(rule), (operands,), dynamic_shapes=shapes), path)
    except Exception as error:
        raise ValueError(
            f"preflight cannot take CustomRule {rule.name!r}, since torch.export refuses its function. Write "
            "a branch on a tensor's value with torch.where."
        ) from error


@functools.cache
def _imported(path: Path) -> Callable[..., Any]:
    from torch.export.passes import move_to_device_pass

    @functools.cache
    def on(device: torch.device) -> nn.Module:
        return move_to_device_pass(torch.export.load(path), device).module(check_guards=False)

    def step(rows: Tensor, slots: dict[str, Tensor], gradient: Tensor, rate: Tensor) -> Any:
        # `forward` skips the check of shapes, since SparseCore pads the width and passes one rate for all rows.
        new_rows, *new_slots = on(rows.device).forward([gradient, rows, *slots.values(), rate])
        return new_rows, dict(zip(slots, new_slots))

    return step
