"""`ServedTable`: one table's rows, and the lookups in them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tpu_embed._config import Hashed, QuantizationConfig, TableConfig, quantize
from torch_tpu_embed._inputs.bags import Feature
from torch_tpu_embed._modules.key_access import refuse_shared_rows
from torch_tpu_embed._modules.metadata import HASH_SEED, add_metadata, hash_seed, problem_with_seed
from torch_tpu_embed._modules.table_methods import host_keys, host_values, rows_of
from torch_tpu_embed._serving import inputs, storage
from torch_tpu_embed._serving.keys import KeyIndex, hashed_rows
from torch_tpu_embed._serving.weight import DecodedWeight
from torch_tpu_embed._tables import tracers


class ServedTable(nn.Module):
    """A table of a served model.

    Attributes:
        stored: The rows in their storage dtype, and then a row of zeros, which absent entries read. Were they sent to
            a real row with a gain of 0, an infinity in that row would spread.
        dtype: That of the activations.
        index: The keys of a `Vocabulary`.
    """

    stored: Tensor

    def __init__(self, config: TableConfig, stored: Tensor, dtype: torch.dtype, index: KeyIndex | None) -> None:
        super().__init__()
        self.name, self.size, self.dim, self.dtype = str(config.name), config.vocabulary_size, config.dim, dtype
        self.rounding: QuantizationConfig | None = config.quantization_config
        self.kind_of_keys, self.index = config.keys, index
        self.register_buffer("stored", stored)

    def extra_repr(self) -> str:
        return f"{self.size}, {self.dim}, dtype={storage.dtype_of(self.stored)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The activations follow the rest of the model to another dtype."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        add_metadata(destination, prefix, HASH_SEED, hash_seed(self.kind_of_keys))

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *arguments: Any
    ) -> None:
        problem, error_msgs = (
            problem_with_seed(self.name, self.kind_of_keys, local_metadata.get(HASH_SEED)),
            arguments[-1],
        )
        if problem and f"{prefix}stored" in state_dict:
            error_msgs.append(f"{prefix}stored: {problem}")
        else:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)

    @property
    def weight(self) -> Tensor:
        """All rows in the activations' dtype. If they are stored in another, it is a read-only copy."""
        rows = self.stored[: self.size]
        if rows.dtype == self.dtype:
            return rows

        def decode() -> Tensor:
            return self.as_activations(storage.decode(rows))

        is_traced = torch.compiler.is_compiling() or tracers.active_tracer()  # Tracers follow only plain tensors.
        return decode() if is_traced else DecodedWeight.of(decode)

    # Rows by id. The arguments are as in a training table, and no lookup may run during a change.

    def keys(self) -> Tensor:
        """The keys of a vocabulary, ascending."""
        return self._require_index("keeps no list of keys").held()[0]

    def read_rows(self, ids: Any) -> Tensor:
        """The `[n, dim]` values that are stored, on the host and in the activations' dtype."""
        return self.as_activations(storage.decode(self.stored[self._rows(self._host_ids(ids))])).cpu()

    def write_rows(self, ids: Any, values: Any) -> None:
        """Stores `[n, dim]` values, or else raises and changes nothing. A vocabulary gives new keys a row."""
        own, given = self._host_ids(ids), host_keys(ids, f"Table {self.name!r}")
        refuse_shared_rows(self.name, given, own.numpy())  # It also refuses an id that repeats.
        new = host_values(values, (len(own), self.dim), f"the served table {self.name!r}")
        encoded = storage.encode(
            new, storage.dtype_of(self.stored), self.name, lambda row: f"The row of id {given[row]}"
        )
        if self.index is not None:
            self.index.insert(own, self.name)
        self.stored[self._rows(own)] = encoded.to(self.stored.device)

    def reset_rows(self, ids: Any) -> None:
        """Forgets keys of a vocabulary, which then read zeros."""
        index, keys = self._require_index("cannot forget rows"), self._host_ids(ids)
        self.stored[self._rows(keys)] = 0
        index.remove(keys)

    def _require_index(self, lack: str) -> KeyIndex:
        if self.index is None:
            raise ValueError(
                f"The served table {self.name!r} has keys={self.kind_of_keys}, so it {lack}. That takes a Vocabulary."
            )
        return self.index

    def _host_ids(self, ids: Any) -> Tensor:
        """Checked rows, or a vocabulary's keys."""
        return torch.from_numpy(rows_of(self.name, self.size, self.kind_of_keys, ids).copy())

    def _rows(self, host_ids: Tensor) -> Tensor:
        ids = host_ids.to(self.stored.device)
        return ids if self.index is None else self.index(ids)

    # Lookups

    def find(self, feature: Feature, ids: Tensor, sample_of: Callable[[int], int]) -> tuple[Tensor, Tensor | None]:
        """The row of `stored` for each of flat `ids`, and which entries count, as in `inputs.valid_ids`."""
        if self.kind_of_keys is None:
            rows, present = inputs.valid_ids(feature, ids, sample_of)
        elif isinstance(self.kind_of_keys, Hashed):
            keys, present = inputs.valid_keys(feature, ids)
            rows = hashed_rows(keys, self.kind_of_keys.seed, self.size)
        else:  # A key with no row reads the zeros, but counts.
            assert self.index is not None
            keys, present = inputs.valid_keys(feature, ids)
            rows = self.index(keys)
        return rows if present is None else torch.where(present, rows, self.size), present

    def as_activations(self, values: Tensor) -> Tensor:
        return values if values.dtype == self.dtype else values.to(self.dtype)

    def take(self, rows: Tensor) -> Tensor:
        """The `[n, dim]` values that lookups see in flat `rows`, in float32 or wider."""
        if storage.has_quantized_bag(self.stored):
            values = storage.quantized_sum(self.stored, rows, torch.arange(rows.shape[0] + 1, device=rows.device), None)
        else:
            values = storage.decode(self.stored.index_select(0, rows))
        if self.rounding is None:
            return values
        return quantize(values, self.rounding).masked_fill(rows[:, None] == self.size, 0)

    def sum(self, rows: Tensor, splits: Tensor, gains: Tensor | None) -> Tensor:
        """The sum of `rows` times `gains` between each two `splits`, in float32 or wider."""
        if self.rounding is None and storage.has_quantized_bag(self.stored):
            gains = None if gains is None else gains.float()
            return storage.quantized_sum(self.stored, rows, splits, gains)
        if self.rounding is None and self.stored.dtype in (torch.float32, torch.float64):
            return pool(self.stored, splits, "sum", rows, gains)
        return pool(self.take(rows), splits, "sum", gains=gains)  # torch's bag would round its sums to 16 bits.


def pool(values: Tensor, splits: Tensor, mode: str, rows: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
    """Combines the `rows` of `values`, by default all in turn, between each two `splits`."""
    rows = torch.arange(values.shape[0], device=values.device) if rows is None else rows
    gains = gains if gains is None or gains.dtype == values.dtype else gains.to(values.dtype)
    return F.embedding_bag(rows, values, splits, mode=mode, per_sample_weights=gains, include_last_offset=True)
