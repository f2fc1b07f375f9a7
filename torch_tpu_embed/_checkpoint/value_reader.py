"""`ValueReader`: a checkpoint's nested values, such as its `extra`, with their tensors whole on the host."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_tpu_embed._checkpoint import dense, manifest, values
from torch_tpu_embed._checkpoint.chunks import ChunkReader
from torch_tpu_embed._checkpoint.folder import Folder
from torch_tpu_embed._checkpoint.manifest import DTYPES, Manifest, Node, damaged


class ValueReader:
    """It verifies the files that a value needs, and no others. A tensor that was saved once is read once."""

    def __init__(self, folder: Folder, saved: Manifest, reader: ChunkReader) -> None:
        self._where, self._saved, self._reader = folder.describe(manifest.NAME), saved, reader
        self._tensors: dict[int, Tensor] = {}

    def reads(self, node: Node) -> list[tuple[int, range]]:
        """The arrays that a value needs, each with its rows."""
        arrays = self._saved.arrays
        return [(number, range(arrays[number].rows)) for number in values.arrays_in(node) if number < len(arrays)]

    def decode(self, node: Node) -> Any:
        for number, rows in self.reads(node):
            for name in sorted(self._reader.files_of(number, rows)):
                self._reader.verify(name)
        try:
            return values.decode(node, self._tensor)
        except manifest.MALFORMED as error:
            raise damaged(f"{self._where} holds an invalid value ({error})") from error

    def decode_group(self, node: Node) -> dict[str, Any]:
        group = self.decode(node)
        if not isinstance(group, dict) or "lr" not in group:
            raise damaged(f"{self._where} holds a table with no rate")
        return group

    def _tensor(self, number: int) -> Tensor:
        if number not in self._tensors:
            array = self._saved.arrays[number]
            self._tensors[number] = torch.empty(array.shape, dtype=DTYPES[array.dtype], device="cpu")
            dense.write(self._tensors[number], array, functools.partial(self._reader.read, number))
        return self._tensors[number]
