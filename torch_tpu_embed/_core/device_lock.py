"""`DeviceLock`: lets another thread use tables on a lazy device while the thread that trains stands still."""

import functools
import threading
import time
from typing import Any

import torch

from torch_tpu_embed._runtime import runtime_of

# A thread that has not used a table for so long has stopped training, and may be waiting for the other one to end.
IDLE_SECONDS = 5.0
_POLL_SECONDS = 0.001


class DeviceLock:
    """A sync runs whatever any thread has traced, and fails if one is tracing meanwhile.

    Users trace and sync outside the library, so holding a lock is not enough: the trainer must be waiting for it.
    """

    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        self._trainer: threading.Thread | None = None
        self._trainer_seen_at = 0.0
        self._is_trainer_waiting = False

    def claim(self) -> None:
        """Makes this thread the trainer. Lookups and steps call it."""
        self._trainer = threading.current_thread()

    def note_activity(self) -> None:
        if self._trainer is threading.current_thread():
            self._trainer_seen_at = time.monotonic()

    def refuse_beside_training(self) -> None:
        """For a deepcopy or a pickle, most of which runs outside the library, and so outside the lock."""
        if self._trainer is threading.current_thread() or self.lock._is_owned():
            return
        seen_at = self._trainer_seen_at
        while self._is_trainer_running() and self._trainer_seen_at == seen_at:
            time.sleep(_POLL_SECONDS)
        if self._is_trainer_waiting or self._trainer_seen_at != seen_at:
            raise RuntimeError(
                "A model on XLA cannot be deep-copied or pickled while another thread trains there, since torch-xla "
                "would fail in one of the two. Use torch_tpu_embed.save or unconvert, or copy on the training thread."
            )

    def acquire(self, held: list[object]) -> None:
        """Takes `lock`, and appends it to `held` in the same instant."""
        if self._trainer is not threading.current_thread():
            held.extend(filter(type(self.lock).acquire, [self.lock]))
            while self._is_trainer_running():
                time.sleep(_POLL_SECONDS)
            return
        try:
            self._is_trainer_waiting = True
            held.extend(filter(type(self.lock).acquire, [self.lock]))
        finally:
            self._is_trainer_waiting = False
        self._trainer_seen_at = time.monotonic()

    def _is_trainer_running(self) -> bool:
        if self._trainer is None or self._is_trainer_waiting or not self._trainer.is_alive():
            return False
        return time.monotonic() < self._trainer_seen_at + IDLE_SECONDS


@functools.cache
def device_lock(device: torch.device) -> DeviceLock | None:
    """Devices that run each op at once need none."""
    return DeviceLock() if runtime_of(device).is_lazy else None
