"""Embedding tables for PyTorch on TPUs: checked input, static shapes and in-place row updates."""

from torch_tpu_embed import _migration, _variants  # noqa: F401  (`_variants` registers Ragged.)
from torch_tpu_embed._checkpoint import describe, load, save, warm_start
from torch_tpu_embed._config import FeatureConfig, Hashed, QuantizationConfig, TableConfig, Vocabulary
from torch_tpu_embed._inputs.batch import Batch
from torch_tpu_embed._inputs.errors import InvalidIdError
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._keys.strings import hash_strings
from torch_tpu_embed._modules import other_modules
from torch_tpu_embed._modules.convert import convert
from torch_tpu_embed._modules.drop_ins import Embedding, EmbeddingBag
from torch_tpu_embed._modules.parameters import dense_parameters, table_parameters
from torch_tpu_embed._modules.sampled_softmax import sampled_softmax
from torch_tpu_embed._modules.summary import summary
from torch_tpu_embed._modules.tpu_embedding import TPUEmbedding
from torch_tpu_embed._optim import torch_optimizers
from torch_tpu_embed._optim.clipping import clip_grad_norm_
from torch_tpu_embed._optim.optimizer import EmbeddingOptimizer
from torch_tpu_embed._rules import FTRL, SGD, Adagrad, AdagradMomentum, Adam, CustomRule, RowwiseAdagrad
from torch_tpu_embed._serving import SERVED_CLASSES, unconvert
from torch_tpu_embed._tables import indexing  # noqa: F401  (It registers F.embedding and the like.)
from torch_tpu_embed._tpu import Report, preflight

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "AdagradMomentum",
    "Adam",
    "Batch",
    "CustomRule",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingOptimizer",
    "FeatureConfig",
    "Hashed",
    "InvalidIdError",
    "QuantizationConfig",
    "Ragged",
    "Report",
    "RowwiseAdagrad",
    "TPUEmbedding",
    "TableConfig",
    "Vocabulary",
    "clip_grad_norm_",
    "convert",
    "dense_parameters",
    "describe",
    "hash_strings",
    "load",
    "preflight",
    "sampled_softmax",
    "save",
    "summary",
    "table_parameters",
    "unconvert",
    "warm_start",
]


def _use_public_names() -> None:
    """Pickles name a class by its module, and the private modules may move."""
    nested = {f"TPUEmbedding.{name}": getattr(TPUEmbedding, name) for name in ("Preparer", "Table", "Tables")}
    nested["Embedding.Link"] = Embedding.Link
    for name, kind in SERVED_CLASSES.items():
        setattr(unconvert, name, kind)
        nested[f"unconvert.{name}"] = kind
    unconvert.__module__ = __name__
    for name, value in ({name: globals()[name] for name in __all__} | nested).items():
        if isinstance(value, type):
            value.__module__, value.__qualname__ = __name__, name


_use_public_names()
_migration.install()
other_modules.install()
torch_optimizers.install()
