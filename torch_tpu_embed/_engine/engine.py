"""`Engine`: a set of tables, from their creation to their lookups."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_tpu_embed._backends import check_tables, make_backend, parameter_backend
from torch_tpu_embed._backends.base import Backend, Contribution
from torch_tpu_embed._backends.capacity import Sizes, grown
from torch_tpu_embed._config import TABLE_DTYPES, TableConfig
from torch_tpu_embed._distributed.placement import Placement
from torch_tpu_embed._engine.autograd import attach, current_backward, device_work
from torch_tpu_embed._engine.deferred import DeferredChecks
from torch_tpu_embed._engine.handle import Handle
from torch_tpu_embed._engine.pending import Pending, merge
from torch_tpu_embed._engine.storage import Storage, copy_rows
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._inputs.batch import Batch, Preparer
from torch_tpu_embed._inputs.structure import Structure
from torch_tpu_embed._plan import Stack, ceil_div, plan_stacks


class Admitted(NamedTuple):
    """A batch that every process has found valid, with the sizes that they agreed on for each stack."""

    batch: Batch
    needs: list[Sizes]
    capacities: list[Sizes]


class Lookup(NamedTuple):
    """One stack's share of a lookup: what its gradient will need."""

    backend: Backend
    saved: Any
    outputs: Sequence[int]  # the numbers of its features
    fixed_id: int | None


class Engine:
    """Tables are numbered as in `tables`, which have their final names and rules.

    A table with no rule has no storage here. Its module owns the Parameter and passes it to each lookup.
    """

    def __init__(
        self,
        tables: Sequence[TableConfig],
        features: Sequence[Feature],
        structure: Structure,
        placement: Placement,
        weight: nn.Parameter | None = None,
    ) -> None:
        """`weight` is an existing Parameter for a lone table with no rule."""
        self.tables, self.features, self.structure = list(tables), tuple(features), structure
        self.placement = placement
        placement.exchange.check_device(placement.device)
        self.stacks = plan_stacks(tables, placement.exchange.shards)
        check_tables(self.tables, placement)
        placement.exchange.check_alike([(s.row_map.sizes, s.dim, s.dtype, list(s.fields)) for s in self.stacks])
        self.places = {
            table: (number, member)
            for number, stack in enumerate(self.stacks)
            for member, table in enumerate(stack.tables)
        }
        self.prepare = Preparer(structure, features, self.stacks, placement.exchange.parts)
        self.handles = [self._make_handle(table, weight) for table in tables]
        self.dropped = [0] * len(features)
        self._capacities: dict[tuple[object, bool], Sizes] = {}
        self._zero_rows: list[tuple[int, int]] = []
        self._reset_transients()
        self.backends = self._allocate(self.stacks, placement)
        if placement.device.type != "meta":
            self._initialize([i for i, table in enumerate(tables) if table.optimizer or weight is None])
            self.tables = [dataclasses.replace(table, initializer=None) for table in self.tables]
        unsharded = [table.name for table in tables if not table.optimizer]
        if unsharded and placement.is_distributed:
            warnings.warn(
                f"Tables {unsharded} have no update rule, so they are ordinary Parameters and are not sharded. "
                "Give them an optimizer to shard them.",
                stacklevel=3,
            )

    def _make_handle(self, table: TableConfig, weight: nn.Parameter | None) -> Handle:
        if weight is None:
            shape = (0,) if table.optimizer else (table.vocabulary_size, table.dim)
            values = torch.empty(shape, dtype=table.dtype, device=self.placement.device)
            weight = nn.Parameter(values, table.trainable)
        return Handle(str(table.name), table.optimizer, weight)

    def _reset_transients(self) -> None:
        self.pending = [Pending([self.handles[i] for i in stack.tables]) for stack in self.stacks]
        self.deferred = DeferredChecks()

    def _allocate(self, stacks: Sequence[Stack], placement: Placement, *, abstract: bool = False) -> dict[int, Backend]:
        with device_work(placement.device):
            return {
                number: make_backend(stack, placement, abstract=abstract)
                for number, stack in enumerate(stacks)
                if stack.rule
            }

    def _initialize(self, indices: Sequence[int]) -> None:
        """Fills tables, and then lets go of their initializers, which may be large or unpicklable."""
        for index in indices:
            table, handle = self.tables[index], self.handles[index]
            if table.optimizer:
                self.storage(index).initialize(handle.name, table.initializer)
            else:
                old = handle.parameter
                values = torch.empty(old.shape, dtype=old.dtype, device="cpu")
                backend = parameter_backend(self.stacks[self.places[index][0]], values)
                Storage(backend, 0).initialize(handle.name, table.initializer)
                handle.replace(nn.Parameter(values.to(old.device), old.requires_grad))
        for index in indices:
            self.tables[index] = dataclasses.replace(self.tables[index], initializer=None)
        while self._zero_rows:
            self.zero_row(*self._zero_rows.pop())

    def zero_row(self, table: int, row_id: int) -> None:
        """Zeroes a row's weights, now or, on the meta device, once they exist."""
        if self.placement.device.type == "meta":
            self._zero_rows.append((table, row_id))
        else:
            self.storage(table).zero_row(row_id)

    def storage(self, table: int) -> Storage:
        number, member = self.places[table]
        return Storage(self.backends[number], member)

    # Moving and copying

    def follow(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Moves the storage to where `nn.Module.to`'s function `convert` would take a tensor like it."""
        if not self.backends:
            return
        old = self.placement.device
        probes = [convert(torch.empty(0, dtype=stack.dtype, device=old)) for stack in self.stacks]
        stacks = [
            dataclasses.replace(stack, dtype=probe.dtype) if stack.rule else stack
            for stack, probe in zip(self.stacks, probes)
        ]
        if probes[0].device == old and stacks == self.stacks:
            for backend in self.backends.values() if old.type == "cpu" and probes[0].is_shared() else ():
                backend.replace_memory(Tensor.share_memory_, list(backend.stack.fields))
            return
        if refused := {stack.dtype for stack in stacks if stack.rule}.difference(TABLE_DTYPES):
            raise ValueError(f"A table with a rule must be either float32 or bfloat16, not {refused.pop()}.")
        if any(pending.members() for pending in self.pending):
            raise RuntimeError("The tables have gradients. Call step() or zero_grad() before moving them.")
        self.check_deferred()
        placement = dataclasses.replace(self.placement, device=probes[0].device)
        placement.exchange.check_device(placement.device)
        backends = self._allocate(stacks, placement)
        if "meta" not in (old.type, placement.device.type):
            for number, backend in backends.items():
                copy_rows(self.backends[number], backend)
        before = self.placement, self.backends
        self._adopt(placement, backends)
        try:
            if old.type == "meta" != placement.device.type:
                self._initialize([i for i, handle in enumerate(self.handles) if handle.rule])
        except Exception:
            self._adopt(*before)
            raise

    def follow_parameter(self, table: int, parameter: nn.Parameter) -> None:
        """Takes note of where `nn.Module.to` has put a table with no rule."""
        was_meta = self.handles[table].parameter.is_meta
        self.handles[table].replace(parameter)
        if was_meta and not parameter.is_meta:
            self._initialize([table])
        if not self.backends:
            self.placement = dataclasses.replace(self.placement, device=parameter.device)

    def make_abstract(self, placement: Placement) -> None:
        """Puts tables of the meta device on XLA placeholders, whose steps can be traced but not run."""
        self._adopt(placement, self._allocate(self.stacks, placement, abstract=True))

    def _adopt(self, placement: Placement, backends: dict[int, Backend]) -> None:
        self.placement, self.backends = placement, backends
        for number, backend in backends.items():
            self.stacks[number] = backend.stack
            for table in backend.stack.tables:
                self.handles[table].follow(placement.device, backend.stack.dtype)

    def __getstate__(self) -> dict[str, Any]:
        """Logical values stand in for the storage. Like a Parameter's, gradients are not copied."""
        state = {k: v for k, v in self.__dict__.items() if k not in ("backends", "pending", "deferred")}
        storages = {i: self.storage(i) for i, handle in enumerate(self.handles) if handle.rule}
        return {**state, "values": {i: one.read_all(list(one.fields)) for i, one in storages.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = state.pop("values")
        self.__dict__.update(state)
        self._reset_transients()
        # The handles know where torch.load's map_location has put the module.
        self.placement = dataclasses.replace(self.placement, device=self.handles[0].parameter.device)
        self.backends = self._allocate(self.stacks, self.placement)
        for table, fields in values.items() if self.placement.device.type != "meta" else ():
            self.storage(table).write_all(fields)

    # Lookups

    def check_deferred(self) -> None:
        """Raises what the device has found wrong with earlier lookups."""
        if self.deferred:
            self.placement.exchange.agree((), self.deferred.take_error())

    def _backend(self, number: int, parameters: Sequence[Tensor]) -> Backend:
        stack = self.stacks[number]
        return self.backends[number] if stack.rule else parameter_backend(stack, parameters[stack.tables[0]])

    def reserve(self, batch_size: int, ids_per_sample: Sequence[int], parameters: Sequence[Tensor]) -> None:
        """Grows the capacity to hold any batch with at most so many ids in each feature."""
        for number, route in enumerate(self.prepare._routes):
            samples, counts, bags = ceil_div(batch_size, route.parts), [0] * len(route.row_map.sizes), 0
            for feature, member in zip(route.features, route.members):
                shape, length = self.features[feature].output_shape, self.features[feature].max_sequence_length
                rows = samples if shape is None else ceil_div(shape[0], route.parts) * math.prod(shape[1:])
                counts[member] += rows * ids_per_sample[feature]
                bags += rows * max(length, 1)
            needs = self._backend(number, parameters).worst_needs(counts, bags)
            for training in (False, True):
                self._grow(number, training, needs)

    def _grow(self, key: object, training: bool, needs: Sequence[int]) -> Sizes:
        """Training has a capacity of its own, so that large evaluation batches do not slow it down."""
        self._capacities[key, training] = grown(self._capacities.get((key, training), ()), needs)
        return self._capacities[key, training]

    def static_length(self, length: int, error: Exception | None, *, headroom: bool) -> int:
        """A length to pad to that is the same in every process. If one has an error, all raise."""
        (length,) = self.placement.exchange.agree([length], error or self.deferred.take_error())
        return self._grow("unpooled", torch.is_grad_enabled(), [length])[0] if headroom else length

    def admit(self, batch: Batch, parameters: Sequence[Tensor], training: bool) -> Admitted:
        """Raises a batch's error, or grows the capacity to hold it."""
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit.trace would record these ids as constants. Trace the layers above the tables."
            )
        if any(parameter.is_meta for parameter in parameters):
            raise RuntimeError("The tables are on the meta device. Call to_empty(device=...) first.")
        error = self.prepare._error_in(batch) or self.deferred.take_error()
        own = [
            self._backend(number, parameters).needs(None if error else batch._stacks[number])
            for number in range(len(self.stacks))
        ]
        agreed = iter(self.placement.exchange.agree(list(itertools.chain(*own)), error))
        needs = [tuple(itertools.islice(agreed, len(sizes))) for sizes in own]
        if current_backward() == -1:  # else activation checkpointing is repeating a lookup
            self.dropped = [total + count for total, count in zip(self.dropped, batch._dropped)]
        return Admitted(batch, needs, [self._grow(number, training, sizes) for number, sizes in enumerate(needs)])

    def run(
        self, admitted: Admitted, parameters: Sequence[Tensor], fixed_id: int | None = None
    ) -> tuple[list[Tensor], list[Lookup]]:
        """Each feature's activations, with no link to the tables, and each stack's record of the lookup."""
        outputs: dict[int, Tensor] = {}
        lookups = []
        for number, route in enumerate(self.prepare._routes):
            backend = self._backend(number, parameters)
            with device_work(backend.device):
                batch, needs, capacity = admitted.batch._stacks[number], admitted.needs, admitted.capacities
                activations, saved = backend.lookup(batch, needs[number], capacity[number])
            outputs.update(zip(route.features, activations))
            lookups.append(Lookup(backend, saved, route.features, fixed_id))
        return [outputs[feature] for feature in range(len(outputs))], lookups

    def lookup(self, batch: Batch, parameters: Sequence[Tensor], fixed_id: int | None = None) -> list[Tensor]:
        """Each feature's activations, differentiable. Row `fixed_id` gets no gradient."""
        admitted = self.admit(batch, parameters, torch.is_grad_enabled())
        return self._attach(*self.run(admitted, parameters, fixed_id), parameters)

    def lookup_ids(self, ids: Tensor, parameter: Tensor, fixed_id: int | None) -> Tensor:
        """Rows of a lone table for int32 ids on its device, which are valid or -1."""
        backend = self._backend(0, [parameter])
        with device_work(backend.device):
            outputs, saved = backend.lookup_ids(ids)
        return self._attach(outputs, [Lookup(backend, saved, [0], fixed_id)], [parameter])[0]

    def _attach(self, outputs: list[Tensor], lookups: list[Lookup], parameters: Sequence[Tensor]) -> list[Tensor]:
        def backward(gradients: Sequence[Tensor | None], due: Sequence[bool]) -> list[Tensor | None]:
            members = [frozenset(m for m, table in enumerate(s.tables) if due[table]) for s in self.stacks]
            if torch.is_grad_enabled() and any(flag and not one.rule for flag, one in zip(due, self.handles)):
                raise RuntimeError(
                    "create_graph=True is not supported for a table's own gradient. Leave the table out of the "
                    "inputs, or keep it a torch.nn module with convert's skip."
                )
            for number in self.backends:
                self.pending[number].check_room(members[number], current_backward())
            dense: list[Tensor | None] = [None] * len(due)
            for number, lookup in enumerate(lookups):
                if not members[number]:
                    continue
                contribution = self.contribution(number, lookup, gradients, members[number])
                if (stack := lookup.backend.stack).rule:
                    self.pending[number].add(contribution, current_backward())
                else:
                    with device_work(lookup.backend.device):
                        (whole,) = merge(lookup.backend, [contribution], {})
                    dense[stack.tables[0]] = whole.values.to(stack.dtype)
            return dense

        trains = [parameters[feature.table].requires_grad for feature in self.features]
        return attach(outputs, trains, parameters, backward)

    def contribution(
        self, number: int, lookup: Lookup, gradients: Sequence[Tensor | None], members: frozenset[int]
    ) -> Contribution:
        """The row gradients of one stack, from the gradients of every feature's activations."""
        backend = lookup.backend
        if self.backends.get(number, backend) is not backend:
            raise RuntimeError("The tables were moved after this lookup. Repeat it before using its gradients.")
        with device_work(backend.device):
            gradient = backend.gradient(lookup.saved, [gradients[feature] for feature in lookup.outputs])
        return Contribution(gradient, members, lookup.fixed_id)
