"""`describe`: what a checkpoint holds, and whether its files are sound, with no model."""

import reprlib
from typing import Any

import numpy as np
from torch import Tensor

from torch_tpu_embed._checkpoint import manifest
from torch_tpu_embed._checkpoint.chunks import ChunkReader, size_problems
from torch_tpu_embed._checkpoint.commits import read_committed
from torch_tpu_embed._checkpoint.folder import Path, open_folder
from torch_tpu_embed._checkpoint.manifest import Manifest, SavedHashed, SavedTable, damaged
from torch_tpu_embed._checkpoint.participants import progress_bar
from torch_tpu_embed._checkpoint.value_reader import ValueReader
from torch_tpu_embed._checkpoint.values import array_of
from torch_tpu_embed._exchange.base import ONE_PROCESS


class Description:
    """What a checkpoint holds. It prints as a table.

    Attributes:
        shapes: The shape of each dense tensor and table, by its key in the model's state dict.
        extra: What `load` would return.
    """

    def __init__(self, where: str, saved: Manifest, extra: Any) -> None:
        self._where, self._saved, self.extra = where, saved, extra
        self._numbers = {key: array_of(node) for key, node in saved.model.items()}
        if any(number is not None and number >= len(saved.arrays) for number in self._numbers.values()):
            raise damaged(f"{where} names an array that it does not list")
        self.shapes = {key: tuple(saved.arrays[n].shape) for key, n in self._numbers.items() if n is not None}

    def __repr__(self) -> str:
        saved, tables = self._saved, {table.weight: table for table in self._saved.tables}
        rows = [["key", "shape", "dtype", "rule", "slots", "keys"]]
        rows += [self._row(key, number, tables) for key, number in self._numbers.items()]
        columns = [column for column in zip(*rows) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        size = sum(file.bytes for file in saved.files.values())
        head = f"{self._where}: {size:,} bytes in {len(saved.files):,} file{'s' * (len(saved.files) != 1)}"
        return "\n".join(
            [head, *("  ".join(row).rstrip() for row in zip(*padded)), f"extra: {_Brief().repr(self.extra)}"]
        )

    def _row(self, key: str, number: int | None, tables: dict[int, SavedTable]) -> list[str]:
        if number is None:
            return [_printable(key), "(not a dense tensor)", "", "", "", ""]
        array, table, keys = self._saved.arrays[number], tables.get(number), self._saved.keys.get(key)
        rule = [str(table.rule), ", ".join(table.slots)] if table else ["", ""]
        kind = f"Hashed(seed={keys.seed})" if isinstance(keys, SavedHashed) else "Vocabulary" if keys else ""
        return [_printable(cell) for cell in (key, str(array.shape), array.dtype, *rule, kind)]


def _printable(text: str) -> str:
    """A name from a file must not be able to move a terminal's cursor."""
    return text if text.isprintable() else repr(text)


class _Brief(reprlib.Repr):
    """A `repr` on one line, which gives a tensor's shape in place of its values."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxdict, self.maxstring = 2, 12, 80

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Tensor | np.ndarray) and x.ndim:
            return f"<{type(x).__name__} {list(x.shape)}>"
        if isinstance(x, int) and x.bit_length() > 256:  # Python refuses to print a very long one.
            return f"<int of {x.bit_length()} bits>"
        return super().repr1(dict(x) if isinstance(x, dict) else x, level)


def describe(path: Path) -> Description:
    """What a checkpoint holds, with no model. It reads the manifest and the tensors of `extra`, but no table.

    The result has `.shapes`, by the keys of the model's state dict, and `.extra`. It prints as a table, as does
    `python -m torch_tpu_embed describe PATH`, which with `--verify` also checks every file. Any one rank may call.

    Args:
        path: The checkpoint's folder, or its fsspec URL.

    Raises:
        FileNotFoundError: `path` holds no checkpoint.
        ValueError: What it reads is damaged, or a file is missing or has the wrong size.

    Example:
        >>> te.save(te.Embedding(1000, 16, optimizer=te.Adagrad(0.1)), "run", extra={"step": 100})
        >>> found = te.describe("run")
        >>> found.shapes, found.extra
        ({'weight': (1000, 16)}, {'step': 100})
    """
    folder = open_folder(path)
    saved = read_committed(folder)
    extra = ValueReader(folder, saved, ChunkReader(folder, saved, lambda _: None)).decode(saved.extra)
    return Description(folder.describe(), saved, extra)


def verify(path: Path) -> list[str]:
    """A sentence for each data file that is missing or damaged. It reads them all."""
    folder = open_folder(path)
    saved = manifest.read(folder)
    problems = {name: str(damaged(problem)) for name, problem in size_problems(folder, saved).items()}
    with progress_bar(ONE_PROCESS, "Verifying", sum(file.bytes for file in saved.files.values())) as bar:
        reader = ChunkReader(folder, saved, bar.update)
        for name in saved.files.keys() - problems.keys():
            try:
                reader.verify(name)
            except (ValueError, OSError) as error:
                problems[name] = str(error)
    if problems and manifest.read(folder).folder != saved.folder:
        raise OSError(f"Another save replaced the checkpoint in {folder.describe()} meanwhile. Verify it again.")
    return [problems[name] for name in sorted(problems)]
