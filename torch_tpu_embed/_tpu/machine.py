"""What a report says about the machine that it comes from."""

import importlib.metadata
import importlib.util
import platform
from pathlib import Path

import torch

from torch_tpu_embed._xla import adapter

_PACKAGES = ("torch-tpu-embed", "torch", "torch-xla", "libtpu", "jax", "jax-tpu-embedding", "numba", "numpy")


def software(*more_packages: str) -> str:
    versions = ", ".join(f"{name} {_version(name)}" for name in (*_PACKAGES, *more_packages))
    return f"Python {platform.python_version()} on {platform.platform()}\n{versions}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def processor() -> str:
    """On Linux, `platform.processor` names only the architecture."""
    listing = Path("/proc/cpuinfo")
    names = [line for line in listing.read_text().splitlines() if "model name" in line] if listing.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.processor()


def open_device(device_type: str | None = None) -> torch.device:
    """By default, XLA's device where torch-xla is installed, and else a GPU or the CPU."""
    if device_type == "xla" or (device_type is None and importlib.util.find_spec("torch_xla")):
        return adapter.current_device()
    if device_type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA device. Choose cpu or xla.")
    return torch.device(device_type or ("cuda" if torch.cuda.is_available() else "cpu"))


def describe(device: torch.device) -> str:
    if device.type == "xla":
        generation = adapter.tpu_generation()
        return f"{device}, " + (f"a {generation} TPU" if generation else "XLA's CPU device, not a TPU")
    if device.type == "cuda":
        return f"cuda, {torch.cuda.get_device_name()}"
    return "cpu" if importlib.util.find_spec("torch_xla") else "cpu, without torch-xla"
