"""Dense layers that FSDP2 or tensor parallelism has sharded, whose tensors are `DTensor`s."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_MODULE = "torch.distributed.tensor"  # Importing it is slow, and nothing can be a DTensor until someone has.


def is_dtensor(value: object) -> bool:
    return _MODULE in sys.modules and isinstance(value, sys.modules[_MODULE].DTensor)


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of a tensor, in the same memory."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """An ordinary tensor with all of the values. For a DTensor, every rank of its mesh must call."""
    return tensor.detach().full_tensor() if is_dtensor(tensor) else tensor


def sharded_like(values: Tensor, like: Any) -> Tensor:
    """A DTensor laid out as `like`, from whole `values` that every rank has. It takes no collective."""
    return sys.modules[_MODULE].distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None)


def reduced(scalars: Sequence[Any]) -> list[Tensor]:
    """Ordinary scalars with the same sum. DTensors that are laid out alike share one collective."""
    alike = defaultdict(list)
    for scalar in filter(is_dtensor, scalars):
        alike[scalar.device_mesh, scalar.placements].append(scalar)
    ordinary = [scalar for scalar in scalars if not is_dtensor(scalar)]
    return ordinary + [whole(torch.stack(group).sum()) for group in alike.values()]


def shard_state_on_load(optimizer: Optimizer) -> None:
    """Lets a torch optimizer of DTensors load whole state, as `load` returns it, which its next step would refuse."""
    groups = vars(optimizer).get("param_groups", ())  # A trainer's wrapper has neither groups nor hooks of its own.
    if any(is_dtensor(parameter) for group in groups for parameter in group["params"]):
        optimizer.register_load_state_dict_post_hook(_shard_state)


def _shard_state(optimizer: Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        if is_dtensor(parameter):
            for name, value in state.items():
                if type(value) is Tensor and value.ndim and value.shape == parameter.shape:
                    state[name] = sharded_like(value, parameter)
