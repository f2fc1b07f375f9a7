"""The inner numbers of the batch that docs/architecture.md follows."""

import torch

import torch_tpu_embed as te
from tests.support.devices import ROOT


def test_the_page_shows_the_entries_that_its_batch_has():
    embedding = te.TPUEmbedding([te.FeatureConfig(te.TableConfig(rows, 1)) for rows in (4, 3)], te.SGD())
    (stack,) = embedding.prepare([te.Ragged.from_lists([[3, 1], [3]]), torch.tensor([2, 2])])._stacks
    page = (ROOT / "docs" / "architecture.md").read_text()
    for name, values in stack.parts[0]._asdict().items():
        assert f"`{name} [{', '.join(f'{value:g}' for value in values)}]`" in page
