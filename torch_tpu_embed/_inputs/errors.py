"""Errors about the values in a batch, worded once for ids on the host and on a device."""

from typing import Any

import numpy as np
from torch import Tensor

# The most ids, and the most output vectors, of one lookup. Past it a declared shape is surely a mistake.
MAX_ENTRIES = 2**30

HASH_STRINGS = "turn strings into keys with hash_strings, and give the table keys=Hashed() or keys=Vocabulary()"
KEYS_AS_FLOATS = (
    "floats round large keys, which converting them back does not undo. Read them as integers, as with pandas' "
    'dtype="Int64", and in a list do not mix negative keys with those from 2**63 on'
)


def not_integers(subject: str, name: str, dtype: object) -> str:
    """The message for callers that do not know whether the table has keys."""
    return (
        f"{subject}: {name} must be integers. Received {dtype}; convert with .long(). "
        "Floats round large ids and keys, so read those as integers from the start."
    )


class InvalidIdError(IndexError, ValueError):
    """An id lies outside its table. The message names the feature, the sample and the id.

    Example:
        >>> try:
        ...     te.Embedding(10, 4)(torch.tensor([3, 10]))
        ... except te.InvalidIdError as error:
        ...     print(error)  # doctest: +ELLIPSIS
        The input of 'Embedding', sample 1: id 10 is not in [0, 10), the rows of table 'Embedding'. ...
    """


class InvalidInputError(ValueError, RuntimeError):
    """Input that `torch.nn`'s modules refuse with a RuntimeError, which their callers may catch."""


def check_size(count: int, what: str, subject: str) -> None:
    if count > MAX_ENTRIES:
        raise ValueError(f"{subject}: {count:,} {what} are over the limit of {MAX_ENTRIES:,}. Split the batch.")


def holds_text(values: Any) -> bool:
    """Whether a list, an array or a column, however nested, has a string among its first values."""
    for _ in range(32):
        if isinstance(values, str | bytes):
            return True
        if hasattr(values, "to_pylist"):
            values = values[:64].to_pylist()
        elif hasattr(values, "__array__") and not isinstance(values, Tensor):
            values = np.asarray(values).flat[:64].tolist()
        if not isinstance(values, list | tuple):
            return False
        values = next((one for one in values[:64] if isinstance(one, str | bytes | list | tuple | np.ndarray)), None)
    return False


def hint_for_text(values: Any) -> str:
    """A sentence to end a message with, if the ids that it refuses are strings."""
    return f" To use text as ids, {HASH_STRINGS}." if holds_text(values) else ""


def invalid_id(subject: str, sample: int, value: int, table: str, size: int) -> InvalidIdError:
    return InvalidIdError(
        f"{subject}, sample {sample}: id {value} is not in [0, {size}), the rows of table {table!r}. "
        "Fix the id or enlarge the table. A FeatureConfig can also skip it, "
        "with padding_id or invalid_ids='drop'."
    )


def invalid_weight(subject: str, sample: int, value: object) -> ValueError:
    return ValueError(f"{subject}, sample {sample}: a weight is {value}. Weights must be finite float32 numbers.")


def invalid_splits(subject: str, field: str, index: int, value: int, count: int) -> ValueError:
    return InvalidInputError(
        f"{subject}: {field}[{index}] is {value}. The {field} must start at 0, never decrease, "
        f"and cover exactly the {count} values."
    )
