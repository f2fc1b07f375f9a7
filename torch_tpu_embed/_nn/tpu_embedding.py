"""`TPUEmbedding`: many features, looked up in shared tables in one call."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tpu_embed import _checks
from torch_tpu_embed._config import FeatureConfig, TableConfig
from torch_tpu_embed._distributed.placement import Device, place
from torch_tpu_embed._engine.engine import Engine
from torch_tpu_embed._engine.queue import Queue
from torch_tpu_embed._engine.table import Table
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.batch import Batch, Preparer
from torch_tpu_embed._inputs.kinds import check_size
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._nn.table_module import TableModule
from torch_tpu_embed._plan import WEIGHT
from torch_tpu_embed._rules import Rule, check_rule


class TPUEmbedding(nn.Module):
    """Embedding tables for a structure of features.

    Train it with `backward` and an `EmbeddingOptimizer`, or with `enqueue`, `dequeue` and `apply_gradients`.

    Args:
        feature_config: A `FeatureConfig`, or any nesting of them in tuples, lists and dicts. Features,
            weights, activations and gradients all have this structure.
        optimizer: The update rule of tables that have none of their own. A table with no rule at all is an
            ordinary Parameter with a dense gradient.
        device: Where the tables live.
        mesh: A torch-xla SPMD mesh to shard rows over.
        process_group: A `torch.distributed` group to shard rows over.
        gradient_reduction: With a process group, whether tables follow the "mean" or the "sum" of the ranks'
            losses.
        backend: "auto", or the experimental "sparsecore".
    """

    def __init__(
        self,
        feature_config: Any,
        optimizer: Rule | None = None,
        *,
        device: Device = None,
        mesh: Any = None,
        process_group: Any = None,
        gradient_reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_rule(optimizer)
        structure = Structure(feature_config)
        tables, features = _resolve(structure.flatten(feature_config, "configs"), structure.paths(), optimizer)
        placement = place(device, mesh, process_group, gradient_reduction, backend)
        self._engine = Engine(tables, features, structure, placement)
        self._queue = Queue(self._engine)
        self.tables = _Tables(self._engine)

    @property
    def prepare(self) -> Preparer:
        """`prepare(features, weights=None) -> Batch`: the host half of a lookup, for loader workers."""
        return self._engine.prepare

    @torch._disable_dynamo
    def forward(self, features: Any, weights: Any = None) -> Any:
        """The activations of `features`, which are ids on the host or a `Batch`."""
        outputs = self._engine.lookup(self._batch(features, weights), self.tables._all_parameters())
        return self._engine.structure.unflatten(outputs)

    def build(self, batch_size: int, *, max_ids_per_sample: int | None = None) -> None:
        """Reserves capacity for any batch with at most so many ids in each feature, spread evenly over shards."""
        batch_size = _checks.integer("batch_size", batch_size, 1)
        most = None if max_ids_per_sample is None else _checks.integer("max_ids_per_sample", max_ids_per_sample, 1)
        counts = [feature.max_sequence_length or most or 1 for feature in self._engine.features]
        check_size(batch_size * sum(counts), "ids", "build")
        self._engine.reserve(batch_size, counts, self.tables._all_parameters())

    @torch._disable_dynamo
    def enqueue(self, features: Any, weights: Any = None, training: bool = True) -> None:
        """Checks a batch and queues it. A training batch must later get `apply_gradients`."""
        _checks.boolean("training", training)
        self._queue.enqueue(self._batch(features, weights), self.tables._all_parameters(), training)

    @torch._disable_dynamo
    def dequeue(self) -> Any:
        """The activations of the oldest queued batch: leaves, which require grad if it is for training."""
        return self._engine.structure.unflatten(self._queue.dequeue(self.tables._all_parameters()))

    @torch._disable_dynamo
    def apply_gradients(self, gradients: Any) -> None:
        """Updates the rows of the oldest dequeued training batch. A gradient of None stands for zeros."""
        leaves = self._engine.structure.flatten(gradients, "gradients", exact=True)
        self._queue.apply_gradients(leaves, self.tables._all_parameters())

    def slots(self, table_name: str) -> dict[str, Tensor]:
        """A table's optimizer state, by slot name."""
        return self.tables[table_name]._table.slots()

    def dropped_ids(self) -> dict[str, int]:
        """How many ids this process has dropped under `invalid_ids="drop"`, by the feature's path."""
        names = [path or feature.key for path, feature in zip(self._engine.structure.paths(), self._engine.features)]
        return dict(zip(names, self._engine.dropped))

    def _batch(self, features: Any, weights: Any) -> Batch:
        if not isinstance(features, Batch):
            return self.prepare(features, weights)
        if weights is not None:
            raise ValueError("A Batch already holds its weights. Pass them to prepare instead.")
        return features

    def extra_repr(self) -> str:
        placement = self._engine.placement
        shards = f", shards={placement.exchange.shards}" if placement.is_distributed else ""
        backend = "" if placement.backend == "auto" else f", backend={placement.backend!r}"
        return f"features={len(self._engine.features)}, device='{placement.device}'{shards}{backend}"


def _resolve(
    configs: Sequence[Any], paths: Sequence[str], optimizer: Rule | None
) -> tuple[list[TableConfig], list[Feature]]:
    """Tables in order of first use, with their final names and rules, and the features that read them."""
    if not configs:
        raise ValueError("feature_config is empty. It needs at least one FeatureConfig.")
    numbers: dict[TableConfig, int] = {}
    tables: list[TableConfig] = []
    features = []
    for config, path in zip(configs, paths):
        if not isinstance(config, FeatureConfig):
            raise ValueError(f"feature_config must hold FeatureConfigs, but at {path!r} has a {type(config)}.")
        if config.table not in numbers:
            name = f"table_{len(tables)}" if config.table.name is None else config.table.name
            if any(table.name == name for table in tables):
                raise ValueError(
                    f"Multiple tables with name {name} found. Rename one, or to share a table, use one "
                    "TableConfig object."
                )
            numbers[config.table] = len(tables)
            tables.append(dataclasses.replace(config.table, name=name, optimizer=config.table.optimizer or optimizer))
        table = tables[numbers[config.table]]
        features.append(
            Feature(
                subject=f"Feature {path or config.name!r}" if path or config.name else "The feature",
                table=numbers[config.table],
                table_name=str(table.name),
                vocabulary_size=table.vocabulary_size,
                combiner=table.combiner,
                max_sequence_length=config.max_sequence_length,
                output_shape=config.output_shape,  # type: ignore[arg-type]
                padding_id=config.padding_id,
                drops_invalid_ids=config.invalid_ids == "drop",
                key=path if config.name is None else config.name,
            )
        )
    return tables, features


class _Table(TableModule):
    def __init__(self, table: Table) -> None:
        super().__init__()
        self._hold(table)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        """Below `_Tables`, that has done the loading."""
        if not prefix:
            super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _get_name(self) -> str:
        return "Table"

    def extra_repr(self) -> str:
        config = self._table.engine.tables[self._table.index]
        rule = config.optimizer and type(config.optimizer).__name__
        return f"{config.vocabulary_size}, {config.dim}, combiner={config.combiner!r}, optimizer={rule}"


class _Tables(nn.Module):
    """The tables by name. Unlike in a `ModuleDict`, a name may be any string, dots included."""

    _modules: dict[str, _Table]  # type: ignore[assignment]

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        for index, handle in enumerate(engine.handles):
            self._modules[handle.name] = _Table(Table(engine, index))

    def __getitem__(self, name: str) -> _Table:
        if name not in self._modules:
            raise KeyError(f"There is no table named {name!r}. The tables are {_checks.show(list(self))}.")
        return self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def _all_parameters(self) -> list[Tensor]:
        return [table._parameter() for table in self._modules.values()]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads all tables or none. torch would tell keys apart by their dots, and so misread names."""
        tables = {f"{prefix}{name}.{WEIGHT}": table for name, table in self._modules.items()}
        given = {key: value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [key for key in given if key not in tables]
        problems = [
            f"{key}: {problem}"
            for key, table in tables.items()
            if key in given and (problem := table._problem_with(given[key]))
        ]
        error_msgs += problems
        for key, table in tables.items():
            if key in given and not problems:
                own_prefix = key.removesuffix(WEIGHT)
                own = {key: given[key]}
                TableModule._load_from_state_dict(table, own, own_prefix, local_metadata, strict, [], [], error_msgs)
            elif key not in given:
                missing_keys.append(key)
