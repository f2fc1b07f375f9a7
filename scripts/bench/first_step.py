"""Prints the seconds of this process's first step on the CPU, for a model with tables of ten widths."""

import time

import torch

import torch_tpu_embed as te

WIDTHS = (1, 4, 8, 12, 16, 24, 32, 64, 100, 128)


def main() -> None:
    features = [te.FeatureConfig(te.TableConfig(1000, width)) for width in WIDTHS]
    embedding = te.TPUEmbedding(features, te.Adagrad(0.1))
    head = torch.nn.Linear(sum(WIDTHS), 1)
    optimizer = te.EmbeddingOptimizer(embedding, dense=torch.optim.SGD(head.parameters(), 0.1))
    batch = [torch.randint(1000, (256, 3)) for _ in WIDTHS]
    start = time.perf_counter()
    head(torch.cat(embedding(batch), 1)).sum().backward()
    optimizer.step()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
