"""`Job`: a module and a batch as plain data, from which another process rebuilds them."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_tpu_embed._config import QuantizationConfig, TableConfig, Vocabulary
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._tpu import rules
from torch_tpu_embed._tpu.topology import Topology

_ARRAYS = ("ids", "splits", "gains")


class Job(NamedTuple):
    tables: list[TableConfig]
    features: list[tuple[int, Bags]]  # each one's table, and its input on one chip
    backend: str
    topology: Topology
    chips: int

    def write(self, folder: Path) -> None:
        writer = rules.RuleWriter(folder)
        description = {
            **self._asdict(),
            "tables": [_describe_table(table, writer) for table in self.tables],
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
        tables = [_rebuild_table(folder, **table) for table in description["tables"]]
        topology = Topology.parse(description["topology"])
        return cls(tables, features, description["backend"], topology, description["chips"])


def _describe_table(table: TableConfig, writer: rules.RuleWriter) -> dict[str, Any]:
    return {
        "vocabulary_size": table.vocabulary_size,
        "dim": table.dim,
        "name": table.name,
        "trainable": table.trainable,
        "dtype": str(table.dtype).removeprefix("torch."),
        "rule": table.optimizer and writer.describe(table.optimizer, table.dim),
        "quantization": table.quantization_config and dataclasses.asdict(table.quantization_config),
        # A Hashed table's ids come as rows. A vocabulary's settings do not change its program.
        "has_vocabulary": isinstance(table.keys, Vocabulary),
    }


def _rebuild_table(
    folder: Path, dtype: str, rule: Any, quantization: Any, has_vocabulary: bool, **fields: Any
) -> TableConfig:
    rule = rule and rules.rebuild(folder, *rule)
    quantization = quantization and QuantizationConfig(**quantization)
    fields["keys"] = Vocabulary() if has_vocabulary else None
    return TableConfig(**fields, optimizer=rule, quantization_config=quantization, dtype=getattr(torch, dtype))
