"""`torch.distributed.checkpoint`'s state-dict helpers, in one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import torch_tpu_embed as te
from tests.support.devices import sync

pytestmark = pytest.mark.filterwarnings("error:.*[Tt]able", "ignore:torch.distributed is")

DENSE = {
    "adam over all": lambda model: torch.optim.Adam(model.parameters(), 0.05),
    "sgd over all": lambda model: torch.optim.SGD(model.parameters(), 0.05),
    "adam over its own": lambda model: torch.optim.Adam(model.head.parameters(), 0.05),
}
OPTIONS = {"default": {}, "full": {"full_state_dict": True}, "flat": {"flatten_optimizer_state_dict": True}}


class Model(nn.Module):
    def __init__(self, **placement):
        super().__init__()
        self.rows = te.Embedding(7, 2, optimizer=te.Adam(0.1, bias_correction=True), **placement)
        self.head = nn.Linear(2, 1, device=placement.get("device"))
        self.bags = te.EmbeddingBag(7, 2, optimizer=te.SGD(0.2), **placement)
        self.tied = te.Embedding(7, 2, optimizer=te.SGD(), **placement)
        self.tied.weight = self.rows.weight
        self.many = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(7, 2, name="t")), te.Adagrad(0.3), **placement)

    def forward(self, ids):
        return self.head(self.rows(ids) * self.bags(ids[:, None]) + self.many(ids) * self.tied(6 - ids)).sin().sum()


def start(seed, dense="adam over all", **placement):
    torch.manual_seed(seed)
    model = Model(**placement)
    return model, te.EmbeddingOptimizer(model, dense=DENSE[dense](model))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.tensor([step, 2 * step % 7])).backward()
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.5
        sync(next(model.parameters()).device)
    return model.state_dict()


def resume(saved, resumed, path, **options):
    options = StateDictOptions(**options)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*saved, options=options))), checkpoint_id=path)
    model_state, optimizer_state = get_state_dict(*resumed, options=options)
    state = {"model": model_state, "optimizer": optimizer_state}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options)


def check_resumes(first, second, path, **options):
    train(*first, range(3))
    resume(first, second, path, **options)
    torch.testing.assert_close(train(*second, range(3, 5)), train(*first, range(3, 5)), rtol=0, atol=0)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dense", DENSE)
def test_a_run_resumes_exactly(dense, options, tmp_path):
    check_resumes(start(0, dense), start(1, dense), tmp_path, **OPTIONS[options])


@pytest.mark.xla
@pytest.mark.exhaustive
def test_a_run_resumes_exactly_on_xla(tmp_path):
    check_resumes(start(0, device="xla"), start(1, device="xla"), tmp_path)


def test_a_frozen_table_loads_its_weights(tmp_path):
    first, second = start(0), start(1)
    for model, _ in (first, second):
        model.many.requires_grad_(False)
    check_resumes(first, second, tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_rate_that_is_a_function_is_not_called(device):
    rates = iter([0.5, 0.25])
    table = te.Embedding.from_pretrained(torch.ones(2, 1), False, optimizer=te.SGD(lambda: next(rates)), device=device)
    optimizer = te.EmbeddingOptimizer(table)
    for _ in range(2):
        table(torch.tensor([1])).backward()
        optimizer.step()
        model_state, optimizer_state = get_state_dict(table, optimizer)
        set_state_dict(table, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    assert table.weight.tolist() == [[1], [0.25]]


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"full_state_dict": True}], ids=str)
def test_a_compiled_model_resumes(options, tmp_path):
    first, (model, optimizer) = start(0), start(1)
    train(*first, range(3))
    resume(first, (torch.compile(model), optimizer), tmp_path, **options)
    torch.testing.assert_close(train(model, optimizer, [3]), train(*first, [3]), rtol=0, atol=0)


def test_a_frozen_table_can_be_left_out():
    model, optimizer = start(0)
    model.bags.requires_grad_(False)
    state, _ = get_state_dict(model, optimizer, options=StateDictOptions(ignore_frozen_params=True))
    assert model.state_dict().keys() - state.keys() == {"bags.weight"}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.Adam])
def test_a_sparse_table_resumes_exactly(kind, tmp_path):
    def start_sparse(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(te.Embedding(7, 2, sparse=True), nn.Linear(2, 1), nn.Flatten(0), nn.Linear(2, 1))
        return model, kind(model.parameters(), 0.1)

    check_resumes(start_sparse(0), start_sparse(1), tmp_path)


def test_a_vocabulary_is_refused_by_name():
    model = nn.Sequential(te.Embedding(8, 1, keys=te.Vocabulary(), optimizer=te.Adagrad(0.1)))
    with pytest.raises(AttributeError, match="cannot save a vocabulary.*torch_tpu_embed.save"):
        get_state_dict(model, te.EmbeddingOptimizer(model))


def test_asking_for_the_state_steps_no_table():
    model, optimizer = start(0)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    _, state = get_state_dict(model, optimizer)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert state["state"]["rows.weight"]["step"] == 0
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.2, 0.3, 0.05]
