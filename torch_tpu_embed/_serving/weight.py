"""`DecodedWeight`: the `.weight` of a served table whose rows are stored in another dtype."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed import _torch_compat


class DecodedWeight(Tensor):
    """A decoded copy of a table's rows, or a view of that copy. No lookup reads it, so it refuses writes."""

    _undo: Callable[[], object]  # decodes the rows into the copy again

    @staticmethod
    def of(decode: Callable[[], Tensor]) -> "DecodedWeight":
        with _torch_compat.inference_mode(False):  # torch counts no writes to a tensor from inference mode.
            values = decode()
            return _read_only(values, lambda: values.copy_(decode()))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """It finds writes by torch's count of them, which covers every function that makes one."""
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            _refuse()
        weights: list[DecodedWeight] = []
        _torch_compat.tree_map_only(cls, weights.append, (args, kwargs))
        with _torch_compat.without_subclass_overrides():
            counts = [_torch_compat.write_count(weight) for weight in weights]
            result = func(*args, **(kwargs or {}))
            if written := [one for one, count in zip(weights, counts) if _torch_compat.write_count(one) != count]:
                for weight in written:
                    weight._undo()
                _refuse()
            if func is Tensor.tolist or isinstance(result, torch.Size):
                return result
            return _torch_compat.tree_map(lambda value: _guarded(value, weights), result)

    def _plain(self) -> Tensor:
        with _torch_compat.without_subclass_overrides():
            return nn.Parameter(self.detach(), self.requires_grad) if isinstance(self, nn.Parameter) else self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


def _read_only(values: Tensor, undo: Callable[[], object]) -> DecodedWeight:
    weight = values.as_subclass(DecodedWeight)
    weight._undo = undo
    return weight


def _guarded(value: Any, weights: list[DecodedWeight]) -> Any:
    """A result of a function of `weights`, made read-only if it shares their memory."""
    has_memory = type(value) is Tensor and value.layout == torch.strided and not _torch_compat.is_transformed(value)
    for weight in weights:
        if has_memory and value.untyped_storage() is weight.untyped_storage():
            return _read_only(value, weight._undo)
        if isinstance(value, np.ndarray) and weight.is_cpu and _starts_inside(value, weight.untyped_storage()):
            value.flags.writeable = False
    return value


def _starts_inside(array: np.ndarray, storage: torch.UntypedStorage) -> bool:
    return 0 <= array.ctypes.data - storage.data_ptr() < storage.nbytes()


def _refuse() -> NoReturn:
    raise RuntimeError(
        "The .weight of this served table is a decoded copy of its rows, so no lookup would see this write. Change the "
        "table with write_rows, or take .weight.clone() to change a copy."
    )
