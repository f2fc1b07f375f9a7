"""A vocabulary in a checkpoint: each rank writes its own keys, and a load deals them out to the shards of its model."""

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._checkpoint.chunks import ChunkReader, ChunkWriter
from torch_tpu_embed._checkpoint.manifest import DTYPES, Array, Manifest, SavedVocabulary, damaged
from torch_tpu_embed._core import transfer
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._core.vocabulary.state import Block, InvalidState, Reload, own_waiting
from torch_tpu_embed._exchange.ranks import Ranks


def add_arrays(key_map: KeyMap, arrays: list[Array]) -> SavedVocabulary:
    """Appends the arrays that `write_keys` will fill."""
    first, writers = len(arrays), key_map.sharding.ranks.size
    arrays += [Array("int64", [key_map.capacity], writers), Array("int64", [key_map.capacity], writers)]
    arrays.append(Array("int64", [0, 3]))
    return SavedVocabulary(first, first + 1, first + 2, key_map.seed, key_map.clock, key_map.sharding.shards)


def write_keys(key_map: KeyMap, saved: SavedVocabulary, arrays: list[Array], writer: ChunkWriter, ranks: Ranks) -> None:
    """Every rank must call. Where all have the whole vocabulary, rank 0 writes it."""
    holders, waiting = key_map.sharding.ranks, own_waiting(key_map)
    counts = holders.gather(len(waiting))
    arrays[saved.waiting].shape[0], first = sum(counts), sum(counts[: holders.rank])
    with ranks.together():
        if holders.size > 1 or ranks.rank == 0:
            keys, last_seen = key_map.own_keys()
            _write(writer, saved.keys, key_map.own_rows, keys[:, None])
            _write(writer, saved.last_seen, key_map.own_rows, last_seen[:, None])
            _write(writer, saved.waiting, range(first, first + len(waiting)), waiting)


def _write(writer: ChunkWriter, number: int, rows: range, values: np.ndarray) -> None:
    for block in transfer.in_blocks(range(len(rows)), values.itemsize * values.shape[1]):
        writer.add(number, rows[block.start], torch.from_numpy(values[block.start : block.stop]))


def is_in_place(key_map: KeyMap, source: SavedVocabulary, saved: Manifest) -> bool:
    """Whether every key keeps its row, so that a rank needs only its own rows of the table."""
    return (source.shards, saved.arrays[source.keys].rows) == (key_map.sharding.shards, key_map.capacity)


def rows_to_read(key_map: KeyMap, source: SavedVocabulary, saved: Manifest) -> range:
    """The saved rows, of the keys and of each field, that this rank may need."""
    return key_map.own_rows if is_in_place(key_map, source, saved) else range(saved.arrays[source.keys].rows)


def plan_reload(key_map: KeyMap, source: SavedVocabulary, saved: Manifest, reader: ChunkReader) -> Reload:
    """Reads and checks the keys, from files that `reader` has verified. It changes nothing."""
    blocks = (
        Block(rows, *(reader.read(number, rows).numpy()[:, 0] for number in (source.keys, source.last_seen)))
        for rows in transfer.in_blocks(rows_to_read(key_map, source, saved), 16)
    )
    waiting = (
        reader.read(source.waiting, rows).numpy()
        for rows in transfer.in_blocks(range(saved.arrays[source.waiting].rows), 24)
    )
    try:
        return Reload(key_map, blocks, waiting, source.seed, source.clock, in_place=is_in_place(key_map, source, saved))
    except InvalidState as problem:
        raise damaged(f"in the vocabulary of table {key_map.name!r}, {problem}") from None


def read_moved(
    reload: Reload, saved: Manifest, reader: ChunkReader, number: int, rows: range, free: float = 0
) -> Tensor:
    """As `reader.read`, for consecutive own rows of a vocabulary's table. One that ends up free is all `free`."""
    if reload.in_place:
        return reader.read(number, rows)
    array, first = saved.arrays[number], rows.start // rows.step
    sources = reload.sources[first : first + len(rows)]
    values = torch.full((len(rows), array.width), free, dtype=DTYPES[array.dtype], device="cpu")
    targets = np.flatnonzero(sources >= 0)
    targets = targets[np.argsort(sources[targets], kind="stable")]
    wanted, start = sources[targets], 0
    while start < len(wanted):
        stop = int(np.searchsorted(wanted, wanted[start] + max(transfer.BLOCK_BYTES // array.row_bytes, 1)))
        block = reader.read(number, range(int(wanted[start]), int(wanted[stop - 1]) + 1))
        values[torch.from_numpy(targets[start:stop])] = block[torch.from_numpy(wanted[start:stop] - wanted[start])]
        start = stop
    return values
