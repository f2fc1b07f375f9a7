"""Resident memory, as Linux reports it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path


def resident_bytes(field: str = "VmRSS") -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def peak_growth(action: Callable[[], object]) -> int:
    """How many bytes the process's resident memory peaks above where it starts."""
    ctypes.CDLL(None).malloc_trim(0)  # or the action could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes()
    action()
    return resident_bytes("VmHWM") - before
