"""A float model from `unconvert`, as a StableHLO program."""

import pytest
import torch
from torch.utils import _pytree as pytree

import torch_tpu_embed as te
from tests.serving import support as serving
from tests.xla_utils.support import export_outputs
from xla_utils import Exported

pytestmark = pytest.mark.xla

DENSE = ("one each", "matrix")


def tensors(arguments):
    return [leaf for leaf in pytree.tree_leaves(arguments) if leaf is not None]


def batches_like(example, names):
    """Other ids and weights, in bags of other lengths, at the shapes of `example`."""

    def redrawn(name, value):
        if isinstance(value, tuple):
            offsets = torch.randint(len(value[0]) + 1, value[1].shape).sort().values
            return redrawn(name, value[0]), offsets * (torch.arange(len(offsets)) > 0)
        return torch.randint(-(name not in ("sum", "mean", "sqrtn", "items", "tags")), serving.ROWS, value.shape)

    ids, weights, items, tags = example
    for _ in range(5):
        yield (
            {name: redrawn(name, ids[name]) for name in names},
            {name: None if one is None else torch.rand_like(one) for name, one in weights.items()},
            redrawn("items", items),
            redrawn("tags", tags),
        )


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        pytest.param(("weighted mean", "one each"), torch.float32, id="two features"),
        pytest.param(serving.ALL, torch.float32, id="every feature", marks=pytest.mark.exhaustive),
        pytest.param(serving.FEW, torch.float16, id="float16", marks=pytest.mark.exhaustive),
    ],
)
def test_a_served_model_is_right_on_other_inputs(names, dtype, tmp_path):
    model, example = serving.Model(te.Adagrad(0.1), names=names), serving.batch(5, names=names)
    served = te.unconvert(model, dtype=dtype)
    export_outputs(torch.export.export(served, example), *tensors(example)).save(tmp_path)
    exported, reference = Exported.load(tmp_path), model if dtype == torch.float32 else served
    for arguments in batches_like(example, names):
        serving.close(list(exported(*tensors(arguments))), tensors(reference(*serving.for_training(*arguments))))
    example[0]["one each"][0] = serving.ROWS
    with pytest.raises(RuntimeError, match=str(serving.ROWS)):
        exported(*tensors(example))


@pytest.mark.exhaustive
@pytest.mark.parametrize("export", [serving.export, torch.export.export], ids=["dynamic", "static"])
def test_a_served_model_with_dense_ids_takes_batch_sizes(export):
    def batch(size):
        ids, weights, items, _ = serving.batch(size, names=DENSE)
        return ids, weights, items, (torch.randint(serving.ROWS, (size, 3)),)

    model = serving.Model(te.Adagrad(0.1), names=DENSE)
    exported = export_outputs(export(te.unconvert(model), batch(2)), *tensors(batch(2)), batch_sizes=[4])
    for arguments in map(batch, (1, 4, 7)):
        serving.close(list(exported(*tensors(arguments))), tensors(model(*arguments)))
