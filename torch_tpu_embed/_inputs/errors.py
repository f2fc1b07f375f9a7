"""Errors about the values in a batch, worded once for ids on the host and on a device."""


class InvalidIdError(IndexError, ValueError):
    """An id lies outside its table."""


def invalid_id(subject: str, sample: int, value: int, table: str, size: int) -> InvalidIdError:
    return InvalidIdError(
        f"{subject}, sample {sample}: id {value} is not in [0, {size}), the rows of table {table!r}. "
        "Fix the id or enlarge the table. A FeatureConfig can also skip it, "
        "with padding_id or invalid_ids='drop'."
    )


def invalid_weight(subject: str, sample: int, value: object) -> ValueError:
    return ValueError(f"{subject}, sample {sample}: a weight is {value}. Weights must be finite float32 numbers.")


def invalid_splits(subject: str, field: str, index: int, value: int, count: int) -> ValueError:
    return ValueError(
        f"{subject}: {field}[{index}] is {value}. The {field} must start at 0, never decrease, "
        f"and cover exactly the {count} values."
    )
