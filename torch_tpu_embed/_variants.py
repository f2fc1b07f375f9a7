"""Registers `Ragged` with `xla_utils.variants`, for shape, copy and decode."""

from collections.abc import Callable

import safetensors
import safetensors.torch
from torch import Tensor

from torch_tpu_embed._inputs.ragged import Ragged
from xla_utils import variants


def _shape(ragged: Ragged) -> tuple[int, None]:
    """The number of bags, and None for their lengths. It reads nothing from the device."""
    return len(ragged.row_splits) - 1, None


def _copy(ragged: Ragged, copy_tensor: Callable[[Tensor], Tensor]) -> Ragged:
    return Ragged(copy_tensor(ragged.values), copy_tensor(ragged.row_splits))


def _decode(data: bytes) -> Ragged:
    expected = "An encoded Ragged is safetensors data with the tensors 'values' and 'row_splits'"
    try:
        tensors = safetensors.torch.load(bytes(memoryview(data)))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{expected}. This data is damaged: {error}") from error
    if tensors.keys() != {"values", "row_splits"}:
        raise ValueError(f"{expected}. Received: {sorted(tensors)}")
    return Ragged(**tensors)


variants.register_shape(Ragged, _shape)
variants.register_decode("torch_tpu_embed.Ragged", _decode)
for _direction in ("host_to_device", "device_to_host", "device_to_device"):
    variants.register_copy(_direction, Ragged, _copy)
