"""`Job`: a module and a batch as plain data, from which another process rebuilds them."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_tpu_embed import _rules
from torch_tpu_embed._config import QuantizationConfig, TableConfig
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._tpu.topology import Topology

_ARRAYS = ("ids", "splits", "gains")


class Job(NamedTuple):
    tables: list[TableConfig]
    features: list[tuple[int, Bags]]  # each one's table, and its input on one chip
    backend: str
    topology: Topology
    chips: int

    def write(self, folder: Path) -> None:
        description = {
            **self._asdict(),
            "tables": [_describe_table(table) for table in self.tables],
            "features": [(table, bags.shape) for table, bags in self.features],
            "topology": str(self.topology),
        }
        arrays: dict[str, Any] = {
            f"{name}{number}": getattr(bags, name)
            for number, (_, bags) in enumerate(self.features)
            for name in _ARRAYS
            if getattr(bags, name) is not None
        }
        (folder / "job.json").write_text(json.dumps(description))
        np.savez(folder / "job.npz", **arrays)

    @classmethod
    def read(cls, folder: Path) -> "Job":
        description = json.loads((folder / "job.json").read_text())
        with np.load(folder / "job.npz") as arrays:
            features = [
                (table, Bags(**{name: arrays.get(f"{name}{number}") for name in _ARRAYS}, shape=tuple(shape)))
                for number, (table, shape) in enumerate(description["features"])
            ]
        tables = [_rebuild_table(**table) for table in description["tables"]]
        topology = Topology.parse(description["topology"])
        return cls(tables, features, description["backend"], topology, description["chips"])


def _describe_table(table: TableConfig) -> dict[str, Any]:
    return {
        "vocabulary_size": table.vocabulary_size,
        "dim": table.dim,
        "name": table.name,
        "trainable": table.trainable,
        "dtype": str(table.dtype).removeprefix("torch."),
        "rule": table.optimizer and _describe_rule(table.optimizer),
        "quantization": table.quantization_config and dataclasses.asdict(table.quantization_config),
    }


def _describe_rule(rule: _rules.Rule) -> tuple[str, dict[str, Any]]:
    name = type(rule).__name__
    if getattr(_rules, name, None) is not type(rule):
        raise ValueError(f"preflight takes the rules of torch_tpu_embed, not the subclass {name}. Use its base class.")
    # Rates reach the device as data, so any number gives the program of a callable.
    numeric = rule._without_rate() if callable(rule.learning_rate) else rule
    return name, dataclasses.asdict(numeric)


def _rebuild_table(dtype: str, rule: Any, quantization: Any, **fields: Any) -> TableConfig:
    if rule:
        name, arguments = rule
        rule = getattr(_rules, name)(**{key: tuple(v) if isinstance(v, list) else v for key, v in arguments.items()})
    quantization = quantization and QuantizationConfig(**quantization)
    return TableConfig(**fields, optimizer=rule, quantization_config=quantization, dtype=getattr(torch, dtype))
