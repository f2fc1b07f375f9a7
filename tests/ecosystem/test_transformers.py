"""A converted BERT under Hugging Face's Trainer, and transformers' resizing of its tables."""

import copy
import os
import pickle
from pathlib import Path

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import run_child, sync

# Wherever torch-xla is installed, the Trainer takes its XLA paths unless this says otherwise, even with use_cpu.
os.environ.setdefault("USE_TORCH_XLA", "0")

pytestmark = pytest.mark.filterwarnings("error:.*[Tt]able '")

SAMPLES = [{"input_ids": (torch.arange(5) * (number + 1) + number) % 20, "labels": number % 2} for number in range(16)]
RATE = 0.1


def bert():
    transformers = pytest.importorskip("transformers")  # It is slow to import, so collection leaves it alone.
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        vocab_size=20, max_position_embeddings=6, initializer_range=1.0, **sizes, **dropout
    )
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(config)


def train(folder, *, converted, device="cpu", resume_from=None, **options):
    """The model's weights, and the gradient norms that the Trainer logged."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model = (te.convert(bert(), te.SGD(RATE)) if converted else bert()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    if converted:
        optimizer = te.EmbeddingOptimizer(model, dense=optimizer)
    arguments = transformers.TrainingArguments(str(folder), use_cpu=device == "cpu", logging_steps=1, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=SAMPLES, optimizers=(optimizer, None))
    trainer.train(resume_from)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert max(norms) > arguments.max_grad_norm
    return {key: value.cpu() for key, value in model.state_dict().items()}, norms


@pytest.mark.exhaustive
def test_the_trainer_with_its_defaults(tmp_path):
    found, expected = train(tmp_path, converted=True), train(tmp_path, converted=False)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_the_trainer_with_clipping_accumulation_and_a_resume(tmp_path):
    check_clipping_accumulation_and_a_resume(tmp_path, "cpu")


@pytest.mark.xla
@pytest.mark.exhaustive
def test_the_trainer_on_xla(tmp_path):
    pytest.importorskip("accelerate")
    run_child(check_clipping_accumulation_and_a_resume, str(tmp_path), "xla", devices=1, USE_TORCH_XLA="1")


def check_clipping_accumulation_and_a_resume(folder, device):
    tmp_path = Path(folder)
    options = {"max_grad_norm": 0.3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    options |= {"max_steps": 6, "save_steps": 3, "device": device}
    expected = train(tmp_path / "stock", converted=False, **options)
    whole = train(tmp_path, converted=True, **options)
    resumed = train(tmp_path, converted=True, resume_from=str(tmp_path / "checkpoint-3"), **options)
    torch.testing.assert_close([whole, resumed], [expected] * 2, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "device"),
    [(24, "cpu"), (12, "cpu"), pytest.param(24, "xla", marks=[pytest.mark.xla, pytest.mark.exhaustive])],
)
def test_a_table_with_no_rule_resizes(size, device):
    results = []
    for model in (bert(), te.convert(bert())):
        model.to(device)(torch.tensor([[19]]).to(device))
        torch.manual_seed(0)
        table = model.cpu().resize_token_embeddings(size, mean_resizing=False)
        loss = model.to(device)(torch.tensor([[size - 1, 3]]).to(device)).logits.sum()
        loss.backward()
        sync(device)
        results.append((loss.cpu(), table.weight.grad.cpu()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert te.summary(table).tables["bert.embeddings.word_embeddings"]["rows"] == size
    for same in (table, copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        with pytest.raises(te.InvalidIdError, match=f"not in .0, {size}."):
            same(torch.tensor([size]))


def test_a_table_with_no_rule_takes_the_size_of_its_data(device):
    table = te.EmbeddingBag(3, 2, mode="sum", padding_idx=2, device=device)
    table(torch.tensor([[2]]))
    table.weight.data, table.padding_idx = torch.arange(5.0)[:, None].to(device), None
    assert table(torch.tensor([[4, 2]])).tolist() == [[6]] and table.read_rows([4]).tolist() == [[4]]


def test_a_table_with_a_rule_says_to_resize_first(device):
    model = te.convert(bert(), te.SGD(RATE)).to(device)
    with pytest.raises(ValueError, match="resize .* before convert"):
        model.resize_token_embeddings(24, mean_resizing=False)
    assert model.get_input_embeddings().num_embeddings == model.config.vocab_size == 20
    torch.testing.assert_close(dict(model.state_dict()), dict(bert().state_dict()), check_device=False)


def test_resizing_keeps_a_tied_head_and_saves(tmp_path):
    transformers = pytest.importorskip("transformers")
    results = []
    for prepare in (lambda model: model, with_a_drop_in):
        config = bert().config
        model = prepare(transformers.BertForMaskedLM(config))
        model.resize_token_embeddings(24)
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        te.save(model, tmp_path)
        te.load(model, tmp_path)
        results.append(model(torch.tensor([[23, 3]])).logits)
    torch.testing.assert_close(*results)


def with_a_drop_in(model):
    stock = model.get_input_embeddings()
    model.set_input_embeddings(te.Embedding.from_pretrained(stock.weight, freeze=False, padding_idx=stock.padding_idx))
    model.tie_weights()
    return model
