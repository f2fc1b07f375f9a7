"""Copies of trained models for serving. Their tables run on torch's own ops, so exported programs need no more."""

from torch_tpu_embed._serving.keys import KeyIndex
from torch_tpu_embed._serving.modules import ServedEmbedding, ServedEmbeddingBag, ServedFeatures, ServedTables
from torch_tpu_embed._serving.table import ServedTable
from torch_tpu_embed._serving.unconvert import unconvert

# Pickles name these as attributes of `unconvert`.
SERVED_CLASSES = {
    kind.__name__: kind
    for kind in (KeyIndex, ServedEmbedding, ServedEmbeddingBag, ServedFeatures, ServedTable, ServedTables)
}

__all__ = ["SERVED_CLASSES", "unconvert"]
