"""Graph utilities for PyTorch on XLA: pruning and export, placement, shape checks, fusion and variants."""

from xla_utils._export.exported import Exported, export_stablehlo
from xla_utils._placement.place import core_of, place_from_neighbors, place_graph, place_modules, set_device
from xla_utils._placement.split import split_by_core
from xla_utils._prune.config import Config, Feed, Fetch, validate_config
from xla_utils._prune.prune import prune
from xla_utils._shapes.checked import shape_checked
from xla_utils._shapes.padded import ShapeMismatchError
from xla_utils._unary.compose import compose_unary
from xla_utils._unary.fuse import fuse_unary_chains
from xla_utils._variants import VariantRegistry, variants

__all__ = [
    "Config",
    "Exported",
    "Feed",
    "Fetch",
    "ShapeMismatchError",
    "VariantRegistry",
    "compose_unary",
    "core_of",
    "export_stablehlo",
    "fuse_unary_chains",
    "place_from_neighbors",
    "place_graph",
    "place_modules",
    "prune",
    "set_device",
    "shape_checked",
    "split_by_core",
    "validate_config",
    "variants",
]
