"""`TPUEmbedding`: many features, looked up in shared tables in one call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torch_tpu_embed import _checks
from torch_tpu_embed._config import FeatureConfig, TableConfig
from torch_tpu_embed._devices import Device, place
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.batch import Batch, Inputs
from torch_tpu_embed._inputs.errors import check_size
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._modules import named_tables, queue
from torch_tpu_embed._modules.table_module import table_ref
from torch_tpu_embed._rules import Rule, check_rule
from torch_tpu_embed._tables import creation, tracers
from torch_tpu_embed._tables.collection import TableCollection
from torch_tpu_embed._tables.lookup import Lookup
from torch_tpu_embed._torch_compat import never_compiled


class Preparer:
    """The host half of a lookup: `prepare(features, weights=None) -> Batch`.

    It is small, stateless and picklable, so it can run in loader workers.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def __call__(self, features: Any, weights: Any = None) -> Batch:
        return self._inputs.pack(lambda: self._inputs.read(features, weights))

    def __getstate__(self) -> dict[str, Any]:
        return self._inputs.pickled()

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._inputs = Inputs.restore(pickled)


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

    Example:
        >>> videos = te.TableConfig(vocabulary_size=1000, dim=16, name="videos")
        >>> features = {"watched": te.FeatureConfig(videos), "next": te.FeatureConfig(videos)}
        >>> embedding = te.TPUEmbedding(features, te.Adagrad(0.1))
        >>> activations = embedding({"watched": te.Ragged.from_lists([[3, 14], [15]]), "next": torch.tensor([9, 2])})
        >>> activations["watched"].shape, activations["next"].shape
        (torch.Size([2, 16]), torch.Size([2, 16]))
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
        self.tables = named_tables.Tables(creation.create(tables, structure, features, placement))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles have a second reference to the tables under each of these names.
        super().__setstate__({name: value for name, value in state.items() if name not in ("_engine", "_queue")})

    def __prepare_scriptable__(self) -> None:
        tracers.refuse(collection_of(self), "torch.jit.script")

    @property
    def prepare(self) -> "Preparer":
        """`prepare(features, weights=None) -> Batch`: the host half of a lookup, for loader workers."""
        return Preparer(collection_of(self).inputs)

    @never_compiled
    def forward(self, features: Any, weights: Any = None) -> Any:
        """Looks up every feature.

        Args:
            features: A `Batch`, or host ids in the structure of `feature_config`. Each is a dense tensor or array,
                a sparse tensor, or a `Ragged`. Dense ids `[B]` are looked up one by one; in any other input the
                last axis is the bag. A feature given as None is skipped, so one tower of a model can run alone.
            weights: None, or in the same structure, None or a weight for each id of a sparse or ragged feature.
                False ignores the weights that TorchRec's `KeyedJaggedTensor` or `JaggedTensor` carries.

        Returns:
            The activations in that structure: `[B, dim]`, or `[B, max_sequence_length, dim]` for a sequence,
            or None for a feature that was skipped.
        """
        collection = collection_of(self)
        tracers.needs_stock_lookup(collection, features, weights)  # There is none, so it raises under a tracer.
        outputs = self._lookup().of_batch(self._batch(features, weights))
        return collection.inputs.structure.unflatten(outputs)

    def build(self, batch_size: int, *, max_ids_per_sample: int | None = None) -> None:
        """Reserves capacity for any batch with at most so many ids in each feature, spread evenly over shards."""
        batch_size = _checks.integer("batch_size", batch_size, 1)
        most = None if max_ids_per_sample is None else _checks.integer("max_ids_per_sample", max_ids_per_sample, 1)
        collection = collection_of(self)
        counts = [feature.max_sequence_length or most or 1 for feature in collection.inputs.features]
        check_size(batch_size * sum(counts), "ids", "build")
        collection.lookups.reserve(self._lookup().stacks(), batch_size, counts)

    @never_compiled
    def enqueue(self, features: Any, weights: Any = None, training: bool = True) -> None:
        """Checks a batch and queues it. A training batch must later get `apply_gradients`."""
        _checks.boolean("training", training)
        queue.enqueue(self._lookup(), self._batch(features, weights), training)

    @never_compiled
    def dequeue(self) -> Any:
        """The activations of the oldest queued batch: leaves, which require grad if it is for training."""
        collection = collection_of(self)
        return collection.inputs.structure.unflatten(queue.dequeue(self._lookup()))

    @never_compiled
    def apply_gradients(self, gradients: Any) -> None:
        """Updates the rows of the oldest dequeued training batch. A gradient of None stands for zeros."""
        collection = collection_of(self)
        leaves = collection.inputs.structure.flatten(gradients, "gradients", exact=True)
        queue.apply_gradients(self._lookup(), leaves)

    def slots(self, table_name: str) -> dict[str, Tensor]:
        """A table's optimizer state, by slot name."""
        return table_ref(self.tables[table_name]).table.slots()

    def dropped_ids(self) -> dict[str, int]:
        """How many ids this process has dropped under `invalid_ids="drop"`, by the feature's path."""
        collection = collection_of(self)
        names = [path or one.key for path, one in zip(collection.inputs.structure.paths(), collection.inputs.features)]
        return dict(zip(names, collection.lookups.dropped))

    def _lookup(self) -> Lookup:
        collection, tables = collection_of(self), self.tables._modules.values()
        evaluating = [number for number, table in enumerate(tables) if not (self.training and table.training)]
        return Lookup(collection, {n: table.weight for n, table in enumerate(tables)}, collection.lookups, evaluating)

    def _batch(self, features: Any, weights: Any) -> Batch:
        if not isinstance(features, Batch):
            return self.prepare(features, weights)
        if weights is not None:
            raise ValueError("A Batch already holds its weights. Pass them to prepare instead.")
        return features

    def extra_repr(self) -> str:
        collection = collection_of(self)
        placement = collection.placement
        shards = f", shards={placement.exchange.shards}" if placement.is_distributed else ""
        backend = "" if placement.backend == "auto" else f", backend={placement.backend!r}"
        return f"features={len(collection.inputs.features)}, device='{collection.device}'{shards}{backend}"

    # These are the types of `.tables[name]`, `.tables` and `.prepare`, under the names that pickles give them.
    Table, Tables, Preparer = named_tables.NamedTable, named_tables.Tables, Preparer


def collection_of(embedding: TPUEmbedding) -> TableCollection:
    return table_ref(next(iter(embedding.tables._modules.values()))).collection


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
            name = named_tables.default_table_name(len(tables)) if config.table.name is None else config.table.name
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
                table_keys=table.keys,
            )
        )
    return tables, features
