"""`EmbeddingOptimizer`, clipping, and what torch's own optimizers do with a table."""
