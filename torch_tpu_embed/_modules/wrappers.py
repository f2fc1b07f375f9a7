"""The modules that only wrap another, and leave no trace in checkpoints or served models."""

from torch import nn

from torch_tpu_embed import _torch_compat


def wrapped_child_name(module: nn.Module) -> str | None:
    """The name under which DDP, `DataParallel` or `torch.compile` holds its module, if `module` is one of these."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return _torch_compat.compiled_child_name(module)
