"""Embedding tables for PyTorch on TPUs: checked input, static shapes and in-place row updates."""

from torch_tpu_embed import _variants  # noqa: F401  (registers Ragged)
from torch_tpu_embed._checkpoint import load, save
from torch_tpu_embed._config import FeatureConfig, QuantizationConfig, TableConfig
from torch_tpu_embed._inputs.batch import Batch
from torch_tpu_embed._inputs.errors import InvalidIdError
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._nn.convert import convert
from torch_tpu_embed._nn.drop_ins import Embedding, EmbeddingBag
from torch_tpu_embed._nn.tpu_embedding import TPUEmbedding
from torch_tpu_embed._optim import EmbeddingOptimizer, clip_grad_norm_
from torch_tpu_embed._rules import FTRL, SGD, Adagrad, AdagradMomentum, Adam, RowwiseAdagrad
from torch_tpu_embed._tpu import Report, preflight

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "AdagradMomentum",
    "Adam",
    "Batch",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingOptimizer",
    "FeatureConfig",
    "InvalidIdError",
    "QuantizationConfig",
    "Ragged",
    "Report",
    "RowwiseAdagrad",
    "TPUEmbedding",
    "TableConfig",
    "clip_grad_norm_",
    "convert",
    "load",
    "preflight",
    "save",
]
