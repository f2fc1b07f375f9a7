"""`TableCollection`: ties a module's tables in the core to their Parameters, to autograd and to `nn.Module.to`."""

import copy
import dataclasses
import functools
import itertools
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from torch_tpu_embed import _checks, _devices, _torch_compat
from torch_tpu_embed._callers import warn
from torch_tpu_embed._config import TABLE_DTYPES, TableConfig, Vocabulary
from torch_tpu_embed._core.capacity import Capacity
from torch_tpu_embed._core.locking import COPY, TableLock
from torch_tpu_embed._core.lookups import Accepted, Lookups, Record
from torch_tpu_embed._core.placement import Placement
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.table_set import TableSet
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._core.vocabulary.owners import Sharding
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.batch import Batch, Inputs, plan_routes
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._plan import StackPlan, plan_stack, plan_stacks
from torch_tpu_embed._runtime import Runtime, host_count, outside_inference_mode, runtime_of
from torch_tpu_embed._spans import span
from torch_tpu_embed._tables.autograd import attach
from torch_tpu_embed._tables.gradients import RowGradients
from torch_tpu_embed._tables.handle import Handle
from torch_tpu_embed._tables.pickled_tables import pickled_table, restore_table
from torch_tpu_embed._tables.tables import DenseTable, StoredTable, Table

T = TypeVar("T")


class TableCollection:
    """The tables of one `TPUEmbedding`, or the one table of drop-ins that are tied.

    Methods that take `tensors` want, for each table, what its module now holds as its Parameter.
    """

    def __init__(
        self,
        configs: Sequence[TableConfig],
        plans: Sequence[StackPlan],
        inputs: Inputs,
        placement: Placement,
        parameters: Sequence[nn.Parameter],
        is_drop_in: bool,
    ) -> None:
        """Allocates the tables that have a rule, with their contents unset. `configs` have their final names."""
        names = [str(config.name) for config in configs]
        stored = [plan for plan in plans if plan.formula]
        self.plans, self.is_drop_in = list(plans), is_drop_in
        self.table_set = TableSet(names, stored, placement, _devices.make_stack)
        self.lock = TableLock(parameters[0].device, placement.exchange.ranks)
        key_maps = {
            number: _key_map(config, placement, self.lock)
            for number, config in enumerate(configs)
            if isinstance(config.keys, Vocabulary)
        }
        self.lookups = Lookups(inputs, placement.exchange.ranks, _subject(names), key_maps)
        self.gradients = [
            RowGradients(ledger, [Handle(names[number], parameters[number]) for number in plan.tables], self.lock)
            for plan, ledger in zip(stored, self.table_set.ledgers)
        ]
        tables: dict[int, Table] = {
            number: StoredTable(configs[number], self.table_set, self.lookups, gradients, self.lock)
            for plan, gradients in zip(stored, self.gradients)
            for number in plan.tables
        }
        for plan in plans:
            if (first := plan.tables[0]) not in tables:
                tables[first] = DenseTable(configs[first], plan, parameters[first], self.lock)
        self.tables = [tables[number] for number in range(len(configs))]
        for number, key_map in key_maps.items():
            self.tables[number].set_key_map(key_map)
        self.stored_tables = {table.name: table for table in self.tables if isinstance(table, StoredTable)}

    @staticmethod
    @outside_inference_mode
    def create(
        configs: Sequence[TableConfig],
        structure: Structure,
        features: Sequence[Feature],
        placement: Placement,
        *,
        is_drop_in: bool = False,
        weight: nn.Parameter | None = None,
    ) -> "TableCollection":
        """New tables with their initial values. `weight` is an existing Parameter for a lone table with no rule."""
        exchange, device = placement.exchange, placement.runtime.device
        plans = plan_stacks(configs, exchange.shards)
        _devices.check_tables(configs, placement)
        placement.check_same_tables(plans)
        inputs = Inputs(structure, features, plan_routes(features, plans, exchange.parts))
        parameters = [_new_parameter(config, device) for config in configs] if weight is None else [weight]
        collection = TableCollection(configs, plans, inputs, placement, parameters, is_drop_in)
        if placement.runtime.holds_values and weight is None:
            for table in collection.tables:
                table.initialize()
        unsharded = [table.name for table in collection.tables if table.name not in collection.stored_tables]
        if unsharded and placement.is_distributed:
            warn(
                f"Tables {unsharded} have no update rule, so they are ordinary Parameters and are not sharded. "
                "Give them an optimizer to shard them."
            )
        return collection

    @property
    def inputs(self) -> Inputs:
        return self.lookups.inputs

    @property
    def placement(self) -> Placement:
        """Where the tables with a rule live. Those with none are wherever their Parameters are."""
        return self.table_set.placement

    @property
    def device(self) -> torch.device:
        return next(iter(self.stored_tables.values()), self.tables[0]).parameter.device

    def has_gradients(self) -> bool:
        """Whether any table holds row gradients, once those that were zeroed are dropped."""
        for gradients in self.gradients:
            gradients.drop_zeroed()
        return any(ledger.members for ledger in self.table_set.ledgers)

    # Moving

    @outside_inference_mode
    def apply(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Takes the stored tables to where `nn.Module.to`'s function `convert` would take a tensor like them."""
        if self.lookups.key_maps and self.device.type == "cpu" and _is_shared(convert(torch.empty(0, device="cpu"))):
            names = [key_map.name for key_map in self.lookups.key_maps.values()]
            raise RuntimeError(
                f"The tables {_checks.show(names)} have vocabularies, which cannot be in shared memory: each "
                "process would give the same rows to other keys. Use keys=Hashed(), or a process_group."
            )
        stacks = self.table_set.stacks
        probes = [convert(torch.empty(0, dtype=stack.plan.dtype, device=stack.device)) for stack in stacks]
        if any((probe.device, probe.dtype) != (stack.device, stack.plan.dtype) for probe, stack in zip(probes, stacks)):
            self.move(runtime_of(probes[0].device), [probe.dtype for probe in probes])
        elif probes and _is_shared(probes[0]):
            for stack in stacks:
                for tensor in stack.store.tensors():
                    tensor.share_memory_()

    def move(self, runtime: Runtime, dtypes: Sequence[torch.dtype] | None = None) -> None:
        """`dtypes` are by stored stack."""
        plans = [stack.plan for stack in self.table_set.stacks]
        plans = [dataclasses.replace(plan, dtype=dtype) for plan, dtype in zip(plans, dtypes)] if dtypes else plans
        if refused := {plan.dtype for plan in plans}.difference(TABLE_DTYPES):
            raise ValueError(f"A table with a rule must be either float32 or bfloat16, not {refused.pop()}.")
        if self.has_gradients():
            raise RuntimeError("The tables have gradients. Call step() or zero_grad() before moving them.")
        self.lookups.raise_device_errors()
        self.table_set.move(self.placement.on(runtime), plans, lambda name, rows: self.stored_tables[name].fill(rows))
        self.lock.move_to(runtime.device)
        for table in self.stored_tables.values():
            table.handle.move_to(runtime.device, table.rows.stack.plan.dtype)
            table.is_unshared_copy = False
            if runtime.holds_values:
                table.release_initializer()
            else:
                table.rate.restore_steps(None)  # The slots that it counted for are gone.

    def fit_to(self, weight: Tensor) -> None:
        """Gives a drop-in with no rule and no keys the size of `weight`. Any other table refuses the lookup."""
        table = self.tables[0]
        if not self.is_drop_in or not isinstance(table, DenseTable) or table.config.keys:
            return
        if weight.ndim != 2 or not weight.numel():  # A wrapper has flattened it, or let go of its memory.
            return
        rows, dim = weight.shape
        config, exchange = dataclasses.replace(table.config, vocabulary_size=rows, dim=dim), self.placement.exchange
        self.plans = plan_stacks([config], exchange.shards)
        features = [dataclasses.replace(feature, vocabulary_size=rows) for feature in self.inputs.features]
        routes = plan_routes(features, self.plans, exchange.parts)
        self.lookups.inputs = Inputs(self.inputs.structure, features, routes)
        self.lookups.latest.clear()
        table.resize(config, self.plans[0])

    # Lookups

    def stacks(self, tensors: Sequence[Tensor]) -> list[Stack]:
        return [self.tables[plan.tables[0]].stack_for(tensors[plan.tables[0]]) for plan in self.plans]

    def admitting(self, tensors: Sequence[Tensor]) -> list[int]:
        """The numbers of the tables whose vocabularies can learn: those that have a rule, and are not frozen."""
        return [
            n for n in self.lookups.key_maps if isinstance(self.tables[n], StoredTable) and tensors[n].requires_grad
        ]

    def locked(self, work: Callable[[], T], admitting: Collection[int] = ()) -> T:
        return self.lock.look_up(work, reads_keys=bool(self.lookups.key_maps), admits_keys=bool(admitting))

    def accept(
        self, batch: Batch, tensors: Sequence[Tensor], training: bool, admitting: Collection[int]
    ) -> tuple[list[Stack], list[Accepted]]:
        """The stacks, and each one's share of the batch. A batch that is bad on any rank raises on all."""
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit.trace would record these ids as constants. Trace the layers above the tables."
            )
        if any(tensor.is_meta for tensor in tensors):
            raise RuntimeError("The tables are on the meta device. Call to_empty(device=...) first.")
        stacks = self.stacks(tensors)
        repeated = _torch_compat.current_backward() is not None  # Activation checkpointing repeats lookups there.
        if admitting:
            self.has_gradients()  # A table that has been zeroed lets go of its rows.
        return stacks, self.lookups.accept(stacks, batch, training=training, repeated=repeated, admitting=admitting)

    def lookup(
        self, batch: Batch, tensors: Sequence[Tensor], in_training: Sequence[bool], fixed_id: int | None = None
    ) -> list[Any]:
        """Each feature's differentiable activations, or None if it is skipped. Row `fixed_id` gets no gradient.

        `in_training` is the mode of each table's module.
        """
        admitting = self._admitting_of_forward(tensors, in_training) if self.lookups.key_maps else []
        outputs, records = self.locked(
            lambda: self.lookups.run(*self.accept(batch, tensors, torch.is_grad_enabled(), admitting)), admitting
        )
        if fixed_id is not None:
            records = [record._replace(fixed_id=fixed_id) for record in records]
        return self._attach(outputs, records, tensors, in_training)

    def _admitting_of_forward(self, tensors: Sequence[Tensor], in_training: Sequence[bool]) -> list[int]:
        """Those of `admitting` for which a forward is a training lookup now."""
        admitting = [number for number in self.admitting(tensors) if in_training[number]]
        if admitting and not torch.is_grad_enabled() and _torch_compat.is_in_function_forward():
            raise RuntimeError(
                f"Table {self.tables[admitting[0]].name!r} has a Vocabulary, and is looked up without gradients in an "
                "autograd.Function, as under checkpoint(use_reentrant=True), so it would never admit a key. Look up "
                "outside the checkpointed function, or pass use_reentrant=False. To evaluate, call eval() first."
            )
        if not torch.is_grad_enabled():
            return []
        for number, key_map in self.lookups.key_maps.items():
            trains = in_training[number] and tensors[number].requires_grad
            if trains and number not in admitting and not key_map.own_size and not key_map.has_warned:
                key_map.has_warned = True
                warn(
                    f"Table {key_map.name!r} has no rule, so its Vocabulary admits no keys, and it reads zeros. Give "
                    "it an optimizer, such as torch_tpu_embed.Adagrad(0.1), or load keys into it."
                )
        return admitting

    def lookup_ids(self, ids: Tensor, tensor: Tensor, fixed_id: int | None) -> Tensor:
        """Rows of a lone table for int32 ids on its device, which are valid or -1."""
        stack = self.row_stack(tensor)
        self.lookups.latest[0] = ids.shape[0]

        def look_up() -> tuple[list[Tensor], Any]:
            with span("lookup"), stack.runtime.tracing():
                return stack.lookup_ids(ids)

        outputs, saved = self.locked(look_up)
        return self._attach(outputs, [Record(stack, saved, [0], frozenset([0]), fixed_id)], [tensor], [True])[0]

    def row_stack(self, tensor: Tensor) -> RowStack:
        """The stack of a drop-in."""
        (stack,) = self.stacks([tensor])
        assert isinstance(stack, RowStack)
        return stack

    def _attach(
        self, outputs: list[Any], records: list[Record], tensors: Sequence[Tensor], in_training: Sequence[bool]
    ) -> list[Any]:
        """Autograd sees only the tables that were read, so that DDP can tell which were not."""
        tables = [feature.table for feature in self.inputs.features]
        read = sorted({table for table, output in zip(tables, outputs) if output is not None})
        trains = [output is not None and tensors[table].requires_grad for table, output in zip(tables, outputs)]
        forward = self.lookups.agreements

        def backward(gradients: Sequence[Tensor | None], needs_gradient: Sequence[bool]) -> list[Tensor | None]:
            trained = set(itertools.compress(read, needs_gradient))
            run = functools.partial(self._backward, records, gradients, trained, in_training, forward)
            dense = self.locked(run)
            return [dense[table] for table in read]

        return attach(outputs, trains, [tensors[table] for table in read], backward)

    def _backward(
        self,
        records: Sequence[Record],
        gradients: Sequence[Tensor | None],
        trained: set[int],
        in_training: Sequence[bool],
        forward: int,
    ) -> list[Tensor | None]:
        """Each table's dense gradient, or None. `trained` has the numbers of the tables that need a gradient."""
        receivers = [
            (plan.tables[0], record, members)
            for plan, record in zip(self.plans, records)
            if (members := frozenset(member for member, table in enumerate(plan.tables) if table in trained))
        ]
        error = None
        try:
            self.refuse_freed(gradients)
            for first, record, members in receivers:
                self.tables[first].check_backward(record.stack, members)
                for member in members.intersection(record.claims):
                    record.claims[member].check()
        except RuntimeError as refusal:
            error = refusal
        self.lookups.agree_before("running backward through", error, forward=forward)
        dense: list[Tensor | None] = [None] * len(self.tables)
        for first, record, members in receivers:
            dense[first] = self.tables[first].receive(record.stack, record.contribution(gradients, members))
        for plan, record in zip(self.plans, records):
            for member, claim in record.claims.items():
                awaits_step = plan.formula is not None and plan.tables[member] in trained
                claim.note_backward(awaits_step=awaits_step, is_last=not _torch_compat.backward_keeps_graph())
                if awaits_step and not in_training[plan.tables[member]]:
                    claim.warn_if_not_learning()
        return dense

    def refuse_freed(self, gradients: Sequence[Tensor | None]) -> None:
        for feature, gradient in zip(self.inputs.features, gradients):
            if gradient is not None and _torch_compat.is_freed(gradient):
                raise RuntimeError(
                    f"{feature.subject}: its gradient of shape {list(gradient.shape)} has lost its memory, as after "
                    "untyped_storage().resize_(0). Free it only after the table has received it."
                )

    # Copies and pickles

    def __reduce__(self, *, shares_rows: bool = False) -> Any:
        """A collection is copied and pickled as a dict of plain values, which `TableRef.revived` turns back into one.

        Modules that share a collection get one dict. As with a Parameter, gradients are left out.
        """
        # The placement comes first, so that a pickle refuses a process group before it waits for other ranks' rows.
        return OrderedDict, (self._pickled_placement(),), None, None, self._pickled_items(shares_rows)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """It does not copy the copies of the tables again."""
        result = memo[id(self)] = {}
        result.update(copy.deepcopy(self._pickled_placement() | COPY.run([self.lock], self._copied_state, memo), memo))
        return result

    def _copied_state(self, memo: dict[int, Any]) -> dict[str, Any]:
        """It leaves the copies of all rows in `memo`, those of tables with no rule included."""
        state = self._pickled_state(shares_rows=False)
        for table in state["tables"]:
            copy.deepcopy(table["parameter"], memo)
            memo.update({id(whole): whole for whole in table.get("fields", {}).values()})
        return state

    def _pickled_placement(self) -> dict[str, Any]:
        placement = self.placement
        return {"placement": (placement.exchange.pickled(), placement.backend, placement.is_distributed)}

    def _pickled_items(self, shares_rows: bool) -> Iterator[tuple[str, Any]]:
        state = COPY.run([self.lock], self._pickled_state, shares_rows)
        if child := get_spawning_popen():  # It starts after the pickling, and needs the copies' files to be open.
            vars(child).setdefault("pickled_tables", []).append(state)
        yield from state.items()

    def _pickled_state(self, shares_rows: bool) -> dict[str, Any]:
        self.lookups.agree_before("copying")
        capacities = *self.lookups.capacities, self.lookups.unpooled_capacity
        return {
            "is_drop_in": self.is_drop_in,
            "inputs": self.inputs.pickled(),
            "stacks": [plan.tables for plan in self.plans],
            "tables": [pickled_table(table, shares_rows=shares_rows) for table in self.tables],
            "capacities": [dict(capacity.by_training) for capacity in capacities],
            "dropped": self.lookups.dropped,
        }

    @staticmethod
    @outside_inference_mode
    def restore(state: dict[str, Any]) -> "TableCollection":
        saved = state["tables"]
        configs, parameters = [one["config"] for one in saved], [one["parameter"] for one in saved]
        for one in saved:
            if "fields" in one and (handle := one["parameter"]).is_inference():  # Autograd could not train through it.
                torch.utils.swap_tensors(handle, nn.Parameter(handle.detach().clone(), handle.requires_grad))
        # The handles know where torch.load's map_location has put the module.
        device = next((one["parameter"].device for one in saved if "fields" in one), torch.device("meta"))
        placement = _devices.restore_placement(device, *state["placement"])
        plans = [plan_stack(configs, numbers, placement.exchange.shards) for numbers in state["stacks"]]
        collection = TableCollection(
            configs, plans, Inputs.restore(state["inputs"]), placement, parameters, state["is_drop_in"]
        )
        for table, one in zip(collection.tables, saved):
            restore_table(table, one)
        *collection.lookups.capacities, collection.lookups.unpooled_capacity = map(Capacity, state["capacities"])
        collection.lookups.dropped = list(state["dropped"])
        return collection


# As with any Parameter, a process that gets a module from torch.multiprocessing trains the same memory.
ForkingPickler.register(TableCollection, functools.partial(TableCollection.__reduce__, shares_rows=True))


def _is_shared(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()


def _key_map(config: TableConfig, placement: Placement, lock: TableLock) -> KeyMap:
    """Every host of a mesh has all of a vocabulary, and so has every rank if the table has no rule."""
    exchange = placement.exchange
    if config.optimizer:
        return KeyMap(config, Sharding(exchange.shards, exchange.ranks), lock, is_replicated=host_count() > 1)
    return KeyMap(config, Sharding(), lock, is_replicated=host_count() > 1 or exchange.ranks.size > 1)


def _subject(names: list[str]) -> str:
    """Ranks compare this text, so where it leaves some names out, it has a checksum of them all."""
    if len(names) == 1:
        return f"table {names[0]!r}"
    shown, whole = _checks.show(names), repr(names)
    return f"the tables {shown}" + ("" if shown == whole else f" (checksum {zlib.crc32(whole.encode()):08x})")


def _new_parameter(config: TableConfig, device: torch.device) -> nn.Parameter:
    shape = (0,) if config.optimizer else (config.vocabulary_size, config.dim)
    return nn.Parameter(torch.empty(shape, dtype=config.dtype, device=device), config.trainable)


class TableRef(NamedTuple):
    """One table of a collection, as a module, the optimizer or a `Weight` holds it."""

    collection: TableCollection
    number: int

    @property
    def table(self) -> Table:
        return self.collection.tables[self.number]

    @property
    def stored_table(self) -> StoredTable:
        return self.collection.stored_tables[self.table.name]

    def __reduce__(self) -> Any:
        return tuple, ((self.collection, self.number),)

    @staticmethod
    def revived(pickled: Sequence[Any]) -> "TableRef":
        """The reference that a copied or unpickled one stands for."""
        collection, number = pickled
        if not isinstance(collection, TableCollection):
            if "revived" not in collection:
                revived = TableCollection.restore(collection)
                collection.clear()  # This frees the copy of the tables.
                collection["revived"] = revived
            collection = collection["revived"]
        return TableRef(collection, number)
