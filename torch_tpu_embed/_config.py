"""What users declare: tables, and the features that read them."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _checks
from torch_tpu_embed._keys.distributions import distribution_of
from torch_tpu_embed._keys.hashing import as_key
from torch_tpu_embed._rules import Rule, check_rule

Initializer = Callable[[Tensor], object] | Tensor | np.ndarray

# Rows are numbered in int32 on the device; the gap to 2**31 holds padding.
MAX_ROWS = 2_000_000_000
TABLE_DTYPES = (torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class QuantizationConfig:
    """Rounds a table's looked-up values, ties upward, to try out a narrower type. Gradients and storage ignore it.

    Args:
        num_buckets: How many evenly spaced values there are, both ends included. It is at least 2.
        lower: The least value.
        upper: The greatest value.

    Example:
        >>> rounding = te.QuantizationConfig(num_buckets=3, lower=0.0, upper=1.0)
        >>> table = te.TableConfig(2, 1, [[0.4], [7.0]], quantization_config=rounding)
        >>> te.TPUEmbedding(te.FeatureConfig(table), te.SGD())(torch.tensor([0, 1])).tolist()
        [[0.5], [1.0]]
    """

    num_buckets: int
    lower: float
    upper: float

    def __post_init__(self) -> None:
        if isinstance(self.num_buckets, int) and self.num_buckets < 2:
            raise ValueError(f"num_buckets must be at least 2. Received: {self.num_buckets}")
        object.__setattr__(self, "num_buckets", _checks.integer("num_buckets", self.num_buckets, 2))
        object.__setattr__(self, "lower", _checks.finite("lower", self.lower))
        object.__setattr__(self, "upper", _checks.finite("upper", self.upper))
        if self.lower >= self.upper:
            raise ValueError(f"lower ({self.lower}) must be less than upper ({self.upper}).")


def quantize(rows: Tensor, config: QuantizationConfig) -> Tensor:
    step = (config.upper - config.lower) / (config.num_buckets - 1)
    return config.lower + step * ((rows.clamp(config.lower, config.upper) - config.lower) / step + 0.5).floor()


@dataclass(frozen=True)
class Hashed:
    """Lets a table take any 64-bit ids, by hashing each to a row. It has no state, and keys may share a row.

    The row of a key is `splitmix64(key ^ splitmix64(seed)) % vocabulary_size`, in unsigned 64-bit arithmetic.
    That function never changes.

    Args:
        seed: An integer of at most 64 bits. Under another seed, other keys share rows.

    Example:
        >>> users = te.Embedding(1000, 16, keys=te.Hashed(), optimizer=te.Adagrad(0.1))
        >>> users(torch.tensor([-5, 2**62])).shape
        torch.Size([2, 16])
    """

    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", _checks.key("seed", self.seed) % 2**64)


@dataclass(frozen=True)
class Vocabulary:
    """Lets a table take any 64-bit ids, by giving each a row of its own. `vocabulary_size` is the capacity.

    Keys get rows in training lookups, for which the table needs a rule. Without one it serves what it has loaded.
    A key with no row reads zeros, counts in its bag's mean and trains nothing.

    Args:
        min_count: A key gets its row in the training lookup in which it has occurred so many times.
        evict: Whether, in a full table, the key that training saw longest ago gives its row to a new one.

    Example:
        >>> users = te.Embedding(1000, 16, keys=te.Vocabulary(min_count=2), optimizer=te.Adagrad(0.1))
        >>> users(torch.tensor([-5, 2**62, -5])).shape
        torch.Size([3, 16])
        >>> users.keys()
        tensor([-5])
    """

    min_count: int = 1
    evict: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_count", _checks.integer("min_count", self.min_count, 1))
        if self.min_count >= 2**62:
            raise ValueError(f"min_count must be less than 2**62. Received: {self.min_count}")
        _checks.boolean("evict", self.evict)


Keys = Hashed | Vocabulary | None


@dataclass(frozen=True, eq=False)
class TableConfig:
    """An embedding table. Features share a table when they hold the same `TableConfig` object.

    Args:
        vocabulary_size: The number of rows. Without `keys`, ids run from 0 to `vocabulary_size - 1`.
        dim: The width of a row.
        initializer: A `[vocabulary_size, dim]` array of values, or a function that fills a tensor in place.
            The default is a normal of deviation `1 / sqrt(dim)`, cut at two deviations.
        optimizer: This table's update rule, in place of the module's.
        combiner: How the rows of a bag combine: "sum", "mean" or "sqrtn".
        name: The table's name in state dicts and checkpoints. The default is `table_<number>`.
        quantization_config: Rounding of looked-up values.
        dtype: `torch.float32` or `torch.bfloat16`. Slots are float32 with either.
        trainable: False makes the table start frozen.
        keys: `Hashed()` or `Vocabulary()` makes every 64-bit integer a valid id, and says how it finds its row.

    Example:
        >>> videos = te.TableConfig(vocabulary_size=1000, dim=16, combiner="sum", name="videos")
        >>> te.TPUEmbedding(te.FeatureConfig(videos), te.SGD()).tables["videos"].weight.shape
        torch.Size([1000, 16])
    """

    vocabulary_size: int
    dim: int
    initializer: Initializer | None = field(default=None, repr=False)
    optimizer: Rule | None = None
    combiner: str = "mean"
    name: str | None = None
    quantization_config: QuantizationConfig | None = None
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    trainable: bool = True
    keys: Keys = None

    def __post_init__(self) -> None:
        for name in ("vocabulary_size", "dim"):
            object.__setattr__(self, name, _checks.integer(name, getattr(self, name), 1))
        if self.vocabulary_size > MAX_ROWS:
            raise ValueError(
                f"vocabulary_size {self.vocabulary_size} is over the limit of {MAX_ROWS:,} rows. "
                "Hash the ids into fewer rows, or split the table."
            )
        check_keys(self.keys)
        if isinstance(self.keys, Vocabulary):
            distribution_of(self.initializer, self.dim)
        if self.initializer is not None and not callable(self.initializer):
            object.__setattr__(self, "initializer", self._checked_values(self.initializer))
        check_rule(self.optimizer)
        if not isinstance(self.combiner, str):
            raise ValueError(f"combiner should either be a str or be left out. Received: {_checks.show(self.combiner)}")
        _checks.choice("combiner", self.combiner, ("mean", "sum", "sqrtn"))
        _check_name(self.name)
        if not isinstance(self.quantization_config, QuantizationConfig | None):
            raise ValueError(
                "quantization_config must be a QuantizationConfig or None. "
                f"Received: {_checks.show(self.quantization_config)}"
            )
        if self.dtype not in TABLE_DTYPES:
            raise ValueError(f"dtype must be either float32 or bfloat16. Received: {self.dtype}")
        _checks.boolean("trainable", self.trainable)

    def _checked_values(self, values: object) -> Tensor | np.ndarray:
        array = np.asarray(values) if isinstance(values, list | tuple) else values
        if not (isinstance(array, Tensor) or (isinstance(array, np.ndarray) and array.dtype.kind in "fiu")):
            raise ValueError(
                f"initializer must be a callable (or None), or an array of numbers. Received: {_checks.show(values)}"
            )
        if tuple(array.shape) != (self.vocabulary_size, self.dim):
            raise ValueError(
                f"initializer has shape {list(array.shape)}, but the table is [{self.vocabulary_size}, {self.dim}]."
            )
        return array


@dataclass(frozen=True, eq=False)
class FeatureConfig:
    """An input that is looked up in a table.

    Args:
        table: The table that it reads.
        max_sequence_length: Above 0, ids are not combined: each sample gives this many vectors, cut or
            padded with zeros.
        output_shape: The shape of the result without `dim`. It fixes the batch size, and switches
            `max_sequence_length` off.
        name: The feature's key in a `KeyedJaggedTensor`, in place of its key in the structure.
        padding_id: An id, such as -1, that marks an entry as absent.
        invalid_ids: "raise", or "drop" to treat ids out of range as absent and count them.

    Example:
        >>> history = te.FeatureConfig(te.TableConfig(1000, 16), max_sequence_length=3, padding_id=-1)
        >>> te.TPUEmbedding(history, te.SGD())(torch.tensor([[3, 14], [15, -1]])).shape  # [samples, 3, dim]
        torch.Size([2, 3, 16])
    """

    table: TableConfig
    max_sequence_length: int = 0
    _: KW_ONLY
    output_shape: Sequence[int] | int | None = None
    name: str | None = None
    padding_id: int | None = None
    invalid_ids: str = "raise"

    def __post_init__(self) -> None:
        if not isinstance(self.table, TableConfig):
            raise ValueError(f"table has invalid type {type(self.table)}. Pass a TableConfig.")
        length = _checks.integer("max_sequence_length", self.max_sequence_length, 0)
        object.__setattr__(self, "max_sequence_length", length)
        if self.output_shape is not None:
            sizes = self.output_shape if isinstance(self.output_shape, Sequence) else [self.output_shape]
            shape = tuple(_checks.integer("Each size in output_shape", size, 0) for size in sizes)
            object.__setattr__(self, "output_shape", shape or None)
        _check_name(self.name)
        if self.padding_id is not None and self.table.keys:
            object.__setattr__(self, "padding_id", as_key(_checks.key("padding_id", self.padding_id)))
        elif self.padding_id is not None:
            object.__setattr__(self, "padding_id", _checks.integer("padding_id", self.padding_id, -(2**63)))
        _checks.choice("invalid_ids", self.invalid_ids, ("raise", "drop"))


def check_keys(keys: object) -> None:
    if not isinstance(keys, Keys):
        raise ValueError(f"keys must be None, Hashed() or Vocabulary(). Received: {_checks.show(keys)}")


def _check_name(name: object) -> None:
    if not isinstance(name, str | None):
        raise ValueError(f"name must be a str or None. Received: {_checks.show(name)}")
