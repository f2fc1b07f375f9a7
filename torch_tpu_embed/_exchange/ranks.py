"""Agreements between processes, on the host: sizes to pad to, errors, and which call they are all making."""

import atexit
import contextlib
import json
import os
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._inputs.errors import InvalidIdError, InvalidInputError
from torch_tpu_embed._spans import span


class RankOSError(OSError, RuntimeError):
    """Another rank's `OSError`. A handler for that kind runs on every rank, so that they stay in step."""


# Another rank's error arrives as its type's index here and the start of its message, never as a pickle.
_ERROR_TYPES = (InvalidIdError, InvalidInputError, ValueError, TypeError, FileNotFoundError, OSError, Exception)
# A checkpoint that only another rank misses must not read as a first start.
_STAND_INS = {FileNotFoundError: RuntimeError, OSError: RankOSError, Exception: RuntimeError}
_MESSAGE_CHARACTERS = 1024
_CROSSED = "The ranks' messages have crossed, as when two threads look up tables on one process group. Use one thread."

# The first message of every agreement has this many numbers, since gloo aborts when two sizes differ.
_FIRST_MESSAGE = 32


class Ranks:
    """The processes that make each call together. This base class is one process alone."""

    rank = 0
    size = 1

    def __init__(self) -> None:
        self._names: Counter[str] = Counter()

    def claim(self) -> None:
        """Keeps other threads from the group, for as long as this one lives or until another claims it."""

    def begin_lookup(self) -> None:
        """Lets this thread use the group, which training also claims. It refuses a lookup that not all would make."""

    def gather_tensors(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's host tensor of one shape, by rank."""
        return [tensor]

    def all_to_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Sends host tensor `r` to rank `r`, and returns those received. They may differ in their first axis."""
        return list(tensors)

    def gather_uneven(self, tensor: Tensor) -> list[Tensor]:
        """As `gather_tensors`, for tensors that may differ in their first axis."""
        return self.all_to_all([tensor] * self.size)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank, as JSON returns it."""
        return [json.loads(json.dumps(value))]

    def agree(self, needs: Sequence[int], error: Exception | None, action: str = "") -> list[int]:
        """The largest of every rank's `needs`.

        All ranks raise if any has an `error`, or if they differ in the `action` that they are taking.
        """
        if error is not None:
            raise error
        return list(needs)

    def differing_from(self, rank: int, description: str) -> list[int]:
        """The ranks whose `description` is not that of `rank`."""
        digests = self.gather(_digest(description))
        return [other for other, digest in enumerate(digests) if digest != digests[rank]]

    def distinct_name(self, name: str) -> str:
        """`name`, with a number that tells it from all that were made under that name earlier."""
        self._names[name] += 1
        return f"{name} (number {self._names[name]} of that name, in order of creation)"

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Every rank leaves the block at once. If it raises on one, it raises on all."""
        try:
            yield
        except Exception as error:
            self.agree((), error)
        else:
            self.agree((), None)


class GroupRanks(Ranks):
    """The ranks of a process group, which agree over a gloo group of their own.

    On the user's group an agreement would cut an XLA step's graph in two, or wait for a CUDA device. Even on gloo
    it would hang: with unused parameters, DDP starts its reductions at a different point on each rank.
    """

    # Where replicas are threads of one process, each has a group object of its own.
    _by_group: ClassVar["weakref.WeakKeyDictionary[Any, dict[str, GroupRanks]]"] = weakref.WeakKeyDictionary()
    _locks_by_group: ClassVar["weakref.WeakKeyDictionary[Any, Any]"] = weakref.WeakKeyDictionary()

    def __init__(self, group: Any, purpose: str = "tables") -> None:
        super().__init__()
        self.rank, self.size = group.rank(), group.size()
        if hasattr(group, "prefix_store"):  # It is torch-xla's, whose threads would block each other on one connection.
            store, timeout = group.prefix_store.clone(), group.timeout
        else:
            store, timeout = group.get_group_store(), _torch_compat.group_timeout(group)
        # A store can outlive its group, and keeps the addresses of the earlier one.
        generation = store.add(f"torch_tpu_embed/{purpose}/generation/{self.rank}", 1)
        store = dist.PrefixStore(f"torch_tpu_embed/{purpose}/{generation}", store)
        self.gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        self._process = os.getpid()
        self._owner: threading.Thread | None = None
        self._latest_reader: threading.Thread | None = None

    @classmethod
    def of(cls, group: Any, purpose: str = "tables") -> "GroupRanks":
        """A group's one `GroupRanks` for a purpose, which no other's messages cross. All ranks make the first call."""
        with cls._locks_by_group.setdefault(group, threading.RLock()):  # Making one waits for the other ranks.
            made = cls._by_group.setdefault(group, {})
            if purpose not in made:
                made[purpose] = cls(group, purpose)
            return made[purpose]

    @classmethod
    def close_all(cls) -> None:
        """Ends the threads of each gloo group, which a forked child does not have.

        Such a thread takes the GIL to let go of a finished call's tensors. If Python is shutting down by then, the
        process aborts.
        """
        for ranks in [one for made in cls._by_group.values() for one in made.values()]:
            if ranks._process == os.getpid():
                ranks.gloo = None

    def claim(self) -> None:
        if self.size > 1:
            self._owner = threading.current_thread()

    def begin_lookup(self) -> None:
        if self.size > 1 and _torch_compat.end_ddp_join():
            raise RuntimeError(
                "Tables on a process group cannot be used under DistributedDataParallel's join(): a rank that has run "
                "out of batches would stop serving its rows, and the others would hang. Give that rank empty batches "
                "until all are done, or stop at the shortest with join(throw_on_early_termination=True)."
            )
        self._latest_reader = threading.current_thread()
        if torch.is_grad_enabled() and _torch_compat.current_backward() is None:
            self.claim()

    def _refuse_other_threads(self) -> None:
        """Two threads' messages would cross, in another order on each rank. A backward runs on torch's own threads."""
        owner, current = self._owner, threading.current_thread()
        if owner is None or current in (owner, self._latest_reader):
            return
        if owner.is_alive() and _torch_compat.current_backward() is None:
            raise RuntimeError(
                f"Thread {owner.name!r} uses tables on this process group, so thread {current.name!r} cannot: their "
                "messages to the other ranks would cross. A deepcopy shares the group. Save, copy and change sharded "
                "tables on the thread that trains them, between two steps."
            )

    def gather_tensors(self, tensor: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.size)]
        self.gloo.allgather([tensors], [tensor.contiguous()]).wait()
        return tensors

    def all_to_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        sent, counts = [len(tensor) for tensor in tensors], torch.empty(self.size, dtype=torch.int64, device="cpu")
        self.gloo.alltoall_base(counts, torch.tensor(sent, device="cpu"), [], [], dist.AllToAllOptions()).wait()
        received = tensors[0].new_empty(int(counts.sum()), *tensors[0].shape[1:])
        self.gloo.alltoall_base(
            received, torch.cat(list(tensors)), counts.tolist(), sent, dist.AllToAllOptions()
        ).wait()
        return list(received.split(counts.tolist()))

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        (length,) = self.agree([len(text)], None)
        padded = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
        return [json.loads(one.numpy().tobytes()) for one in self.gather_tensors(padded)]

    def agree(self, needs: Sequence[int], error: Exception | None, action: str = "") -> list[int]:
        self._refuse_other_threads()
        digest = _digest(action)
        numbers = [error is not None, digest, -digest, *needs]
        numbers += [0] * (_FIRST_MESSAGE - len(numbers))
        with span("agree"):  # This is where a rank waits for the slowest.
            has_error, highest, negated_lowest, *largest = self._maximum(numbers[:_FIRST_MESSAGE])
        if has_error:
            raise self._shared(error)
        if highest != -negated_lowest:
            raise self._disagreement(action)
        if len(numbers) > _FIRST_MESSAGE:
            largest += self._maximum(numbers[_FIRST_MESSAGE:])
        return largest[: len(needs)]

    def _maximum(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number over the ranks, in `log2(size)` rounds. gloo's own collectives walk a ring.

        After the round at distance `d`, a rank has heard of the `2 * d` ranks up to itself.
        """
        largest, distance = torch.tensor(numbers, dtype=torch.int64, device="cpu"), 1
        while distance < self.size:
            received = torch.empty_like(largest)
            receiving = self.gloo.recv([received], (self.rank - distance) % self.size, 0)
            self.gloo.send([largest], (self.rank + distance) % self.size, 0).wait()
            receiving.wait()
            largest, distance = torch.maximum(largest, received), 2 * distance
        return largest.tolist()

    def _shared(self, error: Exception | None) -> Exception:
        """This rank's error, or else a likeness of the first that another rank has."""
        report = None
        if error is not None:
            report = [isinstance(error, kind) for kind in _ERROR_TYPES].index(True), str(error)[:_MESSAGE_CHARACTERS]
        reports = self.gather(report)
        if error is not None:
            return error
        if not any(reports):
            return RuntimeError(_CROSSED)
        rank, (number, message) = next((rank, report) for rank, report in enumerate(reports) if report)
        kind = _ERROR_TYPES[number]
        return _STAND_INS.get(kind, kind)(f"On rank {rank}: {message}")

    def _disagreement(self, action: str) -> Exception:
        actions = self.gather(action or "in another call of torch_tpu_embed")
        other = next((rank for rank, theirs in enumerate(actions) if theirs != actions[0]), None)
        if other is None:
            return RuntimeError(_CROSSED)
        return RuntimeError(
            f"The ranks are out of step: rank 0 is {actions[0]}, but rank {other} is {actions[other]}. Every rank "
            "must use its tables in the same order, so do not loop over a set of them, and run backward through "
            "the same lookups in the same order."
        )


atexit.register(GroupRanks.close_all)  # Handlers run in reverse, so one that a user adds later can still save.


def _digest(text: str) -> int:
    return zlib.crc32(text.encode(errors="backslashreplace"))
