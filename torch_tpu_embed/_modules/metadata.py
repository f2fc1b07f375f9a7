"""What tables note in a state dict's `_metadata`. A module gets its own entry back as `local_metadata`."""

from typing import Any

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._config import Hashed, Keys

HASH_SEED = "hash_seed"


def add_metadata(state_dict: dict[str, Any], prefix: str, name: str, value: Any) -> None:
    """Notes `value`, unless it is None, for the module whose keys start with `prefix`."""
    if value is not None and (metadata := _torch_compat.module_metadata(state_dict)) is not None:
        metadata.setdefault(prefix[:-1], {})[name] = value


def hash_seed(keys: Keys) -> int | None:
    return keys.seed if isinstance(keys, Hashed) else None


def problem_with_seed(table: str, keys: Keys, saved_seed: int | None) -> str | None:
    """Why a table cannot load rows that were hashed with `saved_seed`. One without keys takes any."""
    if saved_seed is None or hash_seed(keys) in (None, saved_seed):
        return None
    return (
        f"table {table!r} has keys={keys}, but was saved with keys={Hashed(saved_seed)}, so each id would read "
        "another's row. Give it the same seed."
    )
