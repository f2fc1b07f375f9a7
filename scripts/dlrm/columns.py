"""Criteo's 40 columns: what they are called, and what they hold."""

import bisect
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from training.errors import UserError
from training.rows import Rows

COUNTS, CATEGORIES = 13, 26
NAMES = ("label", *(f"I{i + 1}" for i in range(COUNTS)), *(f"C{i + 1}" for i in range(CATEGORIES)))
EXPECTED = "label, I1 to I13 and C1 to C26"
NO_CATEGORY = 2**32  # a missing category is one more value, with a row of its own

_LABEL = re.compile(r"labels?|click(ed)?")
_NUMBERED = {
    "I": re.compile(r"(?:i|int|integer_feature|dense)_?([0-9]{1,2})"),
    "C": re.compile(r"(?:c|cat|categorical_feature|sparse)_?([0-9]{1,2})"),
}
_POSITIONAL = re.compile(r"(?:|f|v|_?c|col|column)_?([0-9]{1,2})")  # as tools name the columns of a file with no header
_MISSING = pa.array(["", "na", "n/a", "nan", "null", "none", "<na>", "\\n"])
_UNREADABLE = (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError)

Column: TypeAlias = pa.Array | pa.ChunkedArray


def locate(header: Sequence[str], where: str) -> list[int] | None:
    """The place in `header` of each of `NAMES`, or None if it is not the header of a click log."""
    names = [name.strip().lower() for name in header]
    numbers = [int(match[1]) if (match := _POSITIONAL.fullmatch(name)) else None for name in names]
    if numbers in ([*range(len(NAMES))], [*range(1, len(NAMES) + 1)]):
        return list(range(len(NAMES)))

    names = ["label" if _LABEL.fullmatch(name) else name for name in names]
    for letter, pattern in _NUMBERED.items():
        found = {place: int(match[1]) for place, name in enumerate(names) if (match := pattern.fullmatch(name))}
        for place, number in found.items():
            names[place] = f"{letter}{number + (0 in found.values())}"
    missing = [name for name in NAMES if name not in names]
    if len(missing) > len(NAMES) // 2:
        return None
    if missing:
        raise UserError(f"{where}: there is no column {', '.join(missing)}. A click log has {EXPECTED}.")
    for name in NAMES:
        if len(twins := [given for given, known in zip(header, names) if known == name]) > 1:
            raise UserError(f"{where}: the columns {twins} all stand for {name}. Rename all but one.")
    return [names.index(name) for name in NAMES]


def convert(columns: Sequence[Column], where: Callable[[int], str]) -> Rows:
    """The samples in `columns`, text or typed, which are in the order of `NAMES`. `where` describes a row."""
    converted, problems = [], []
    for name, column, (read, expected) in zip(NAMES, columns, _READERS):
        try:
            converted.append(read(column))
        except _UNREADABLE:
            row = _first_unreadable(column, read)
            value = column[row].as_py()
            shown = "empty" if value in (None, "") else f"{value!r:.60}"
            problems.append((row, f"{where(row)}: {name} is {shown}, but must be {expected}."))
    if problems:
        raise UserError(min(problems, key=lambda problem: problem[0])[1])
    return {
        "label": converted[0],
        "counts": np.stack(converted[1 : 1 + COUNTS], axis=1),
        "categories": np.stack(converted[1 + COUNTS :], axis=1),
    }


def _first_unreadable(column: Column, read: Callable[[Column], np.ndarray]) -> int:
    def fails_by(row: int) -> bool:
        try:
            read(column[: row + 1])
        except _UNREADABLE:
            return True
        return False

    return bisect.bisect_left(range(len(column) - 1), True, key=fails_by)


def _tidy(column: Column) -> Column:
    """Numbers as they are, and anything else as trimmed lower-case text. Missing values become null."""
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_integer(column.type):
        return column
    if pa.types.is_dictionary(column.type):
        return _tidy(column.cast(column.type.value_type))
    text = pc.ascii_lower(pc.ascii_trim(column.cast(pa.string()), ' \t"'))
    return pc.if_else(pc.is_in(text, _MISSING), None, text)


def _labels(column: Column) -> np.ndarray:
    column = _tidy(column)
    if column.type == pa.string():
        column = pc.replace_substring_regex(pc.replace_substring_regex(column, "^true$", "1"), "^false$", "0")
    labels = column.cast(pa.float64()).fill_null(-1).to_numpy()
    if not np.isin(labels, (0, 1)).all():
        raise ValueError
    return (labels == 1).astype(np.float32)


def _counts(column: Column) -> np.ndarray:
    # The cast to integers refuses infinities, and a "1.234" that may have meant 1234.
    return _tidy(column).cast(pa.float64()).cast(pa.int64()).fill_null(0).to_numpy().astype(np.float32)


def _categories(column: Column) -> np.ndarray:
    column = _tidy(column)
    if column.type == pa.string():
        column = pc.binary_join_element_wise("0x", column, "").cast(pa.uint32())
    column = column.cast(pa.int64())
    if pc.any(pc.or_(pc.less(column, -(2**31)), pc.greater_equal(column, 2**32))).as_py():
        raise ValueError
    return pc.bit_wise_and(column, 2**32 - 1).fill_null(NO_CATEGORY).to_numpy()  # an int32 holds the same 32 bits


_READERS = (
    (_labels, "0 or 1"),
    *[(_counts, "empty or a whole number, written plainly as in -1, 1234 or 1234.0")] * COUNTS,
    *[(_categories, "empty or a 32-bit hash, written in hexadecimal as in 05db9164")] * CATEGORIES,
)
