"""`hash_strings`: keys for ids that are text."""

from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._keys.hashing import as_key


def hash_strings(values: Any, *, missing: int | None = None) -> Tensor:
    """Turns strings into 64-bit keys, for a table that has `keys`.

    A key is the XXH3-64 hash of the UTF-8 bytes with seed 0, so it is the same in every process, release and language.

    Args:
        values: Strings or bytes, in nested lists or in a NumPy, pandas or pyarrow array of any shape.
        missing: The key of a null (None, NaN, `pandas.NA` or a masked entry), such as a feature's `padding_id`.
            Without it a null raises.

    Returns:
        An int64 tensor on the CPU, with the shape of `values`.

    Example:
        >>> te.hash_strings(["apple", None, b"apple"], missing=-1).tolist()
        [5871078790819449344, -1, 5871078790819449344]
    """
    if missing is not None:
        missing = as_key(_checks.key("missing", missing))
    objects = _as_objects(values)
    flat = objects.ravel().tolist()
    try:
        keys = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, flat)), np.uint64, len(flat)).view(np.int64)
    except (TypeError, UnicodeEncodeError):  # Not all are plain text.
        keys = np.array([_key(value, position, missing) for position, value in enumerate(flat)], np.int64)
    return torch.from_numpy(keys.reshape(objects.shape))


def _as_objects(values: Any) -> np.ndarray:
    if hasattr(values, "to_pylist"):
        values = values.to_pylist()
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    return np.asarray(values, dtype=object)


def _key(value: object, position: int, missing: int | None) -> int:
    if isinstance(value, str):
        try:
            value = value.encode()
        except UnicodeEncodeError:
            raise ValueError(
                f"hash_strings: value {position}, {_checks.show(value)}, has no UTF-8 form. Pass its bytes."
            ) from None
    if isinstance(value, bytes):
        return as_key(xxhash.xxh3_64_intdigest(value))
    if not _is_null(value):
        fix = "Integers are keys as they are."
        if isinstance(value, list | tuple | np.ndarray):
            fix = "For bags of different lengths, hash the flat values and pass them to Ragged.from_lengths."
        raise TypeError(f"hash_strings: value {position} is {_checks.show(value)}, not a str or bytes. {fix}")
    if missing is None:
        raise ValueError(
            f"hash_strings: value {position} is null ({value!r}). Give nulls a key, as in missing=-1, and mark it "
            "as absent with padding_id or padding_idx."
        )
    return missing


def _is_null(value: object) -> bool:
    is_nan = isinstance(value, float | np.floating) and bool(np.isnan(value))
    return value is None or is_nan or type(value).__name__ == "NAType"
