"""`Waiting`: how often one shard has seen the keys that have no row yet."""

import numpy as np

from torch_tpu_embed._keys.index import KEY, Index

COUNT, IS_RECENT = 1, 2  # with KEY, the columns of `Waiting.export`


class _Generation:
    """Counts by key. Records are only appended, and one that is no longer wanted has a count of 0."""

    def __init__(self, room: int = 0) -> None:
        self._index, self._length = Index(np.zeros((room + 1, 2), np.int64)), 0
        self.size = 0  # how many keys have a count

    def take(self, keys: np.ndarray) -> np.ndarray:
        """The counts of distinct keys, which are then forgotten."""
        numbers, counts = self._index.find(keys), self._index.records[:, COUNT]
        taken = counts[numbers]  # -1 is the last record, which is never used.
        counts[numbers] = 0
        self.size -= int(np.count_nonzero(taken))
        return taken

    def put(self, keys: np.ndarray, counts: np.ndarray) -> None:
        """Sets the counts of distinct keys that have none."""
        numbers = self._index.find(keys)
        new = np.flatnonzero(numbers < 0)
        if self._length + len(new) >= len(self._index.records):
            kept = self.export()
            larger = _Generation(2 * (len(kept) + len(keys)))
            larger.put(np.concatenate([kept[:, KEY], keys]), np.concatenate([kept[:, COUNT], counts]))
            vars(self).update(vars(larger))
            return
        numbers[new] = np.arange(self._length, self._length + len(new))
        self._index.add(keys[new], numbers[new])
        self._index.records[numbers, COUNT] = counts
        self._length += len(new)
        self.size += len(keys)

    def export(self) -> np.ndarray:
        records = self._index.records[: self._length]
        return records[records[:, COUNT] > 0]


class Waiting:
    """It keeps two generations. A key that is seen joins the recent one, and `age` forgets the other."""

    def __init__(self, exported: np.ndarray | None = None) -> None:
        self._earlier, self._recent = _Generation(), _Generation()
        if exported is not None:
            for is_recent, generation in enumerate((self._earlier, self._recent)):
                own = exported[exported[:, IS_RECENT] == is_recent]
                generation.put(own[:, KEY], own[:, COUNT])

    def __len__(self) -> int:
        return self._earlier.size + self._recent.size

    @property
    def recent_count(self) -> int:
        return self._recent.size

    def take(self, keys: np.ndarray) -> np.ndarray:
        """The counts of distinct keys, which are then forgotten."""
        return self._earlier.take(keys) + self._recent.take(keys)

    def put(self, keys: np.ndarray, counts: np.ndarray) -> None:
        """Sets the counts of distinct keys that have none."""
        self._recent.put(keys, counts)

    def age(self) -> None:
        self._earlier, self._recent = self._recent, _Generation(self._recent.size * 3 // 2)

    def export(self) -> np.ndarray:
        """`[keys, 3]`, in no order: each key, its count, and 1 if it is of the recent generation."""
        generations = enumerate((self._earlier.export(), self._recent.export()))
        return np.concatenate([np.insert(records, IS_RECENT, is_recent, 1) for is_recent, records in generations])
