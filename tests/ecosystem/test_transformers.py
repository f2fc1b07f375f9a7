"""A converted BERT and T5 under Hugging Face's Trainer, and transformers' resizing of its tables."""

import copy
import os
import pickle
from pathlib import Path

import pytest
import torch

import torch_tpu_embed as te
from tests.checkpoint.test_ranks import shared_folder
from tests.distributed import worlds
from tests.distributed.worlds import as_under_torchrun, scenario
from tests.support.devices import run_child, sync
from tests.support.docs import run_recipe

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


def t5():
    """Its encoder, its decoder and its head share one table, and it reads its tables of position biases itself."""
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "relative_attention_num_buckets": 8}
    config = transformers.T5Config(vocab_size=20, dropout_rate=0, decoder_start_token_id=0, **sizes)
    torch.manual_seed(0)
    return transformers.T5ForConditionalGeneration(config)


def samples_for(make):
    return SAMPLES if make is bert else [{**one, "labels": one["input_ids"].flip(0)[:3]} for one in SAMPLES]


def train(folder, make, tables=None, *, device="cpu", placement=None, resume_from=None, **options):
    """The model's weights, and the gradient norms that the Trainer logged.

    The `tables` are stock, "sparse" or have a "rule".
    """
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model, rule = make(), te.SGD(RATE) if tables == "rule" else None
    if tables:
        te.convert(model, rule, sparse=True, parameters=["lm_head.weight"] * (make is t5), **placement or {})
    optimizer = torch.optim.SGD(model.to(device).parameters(), RATE)
    if rule:
        optimizer = te.EmbeddingOptimizer(model, dense=optimizer)
    if make is t5 and not tables:
        model.tie_weights()  # A move to XLA unties a stock model, and the Trainer would tie it too late.
        optimizer = torch.optim.SGD(model.parameters(), RATE)
    arguments = transformers.TrainingArguments(str(folder), use_cpu=device == "cpu", logging_steps=1, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples_for(make), optimizers=(optimizer, None))
    trainer.train(resume_from)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert max(norms) > arguments.max_grad_norm
    return {key: value.cpu() for key, value in model.state_dict().items()}, norms


@pytest.mark.parametrize("tables", ["sparse", "rule"])
@pytest.mark.parametrize("make", [bert, t5])
def test_the_trainer_with_clipping_accumulation_and_a_resume(make, tables, tmp_path):
    check_clipping_accumulation_and_a_resume(tmp_path, make.__name__, tables, "cpu")


@pytest.mark.xla
@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "tables"), [("bert", "rule"), ("t5", "rule"), ("t5", "sparse")])
def test_the_trainer_on_xla(name, tables, tmp_path):
    pytest.importorskip("accelerate")
    run_child(check_clipping_accumulation_and_a_resume, str(tmp_path), name, tables, "xla", USE_TORCH_XLA="1")


def check_clipping_accumulation_and_a_resume(folder, name, tables, device):
    folder, make = Path(folder), globals()[name]
    options = {"max_grad_norm": 0.3, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    options |= {"max_steps": 6, "save_steps": 3, "device": device}
    expected = train(folder / "stock", make, **options)
    whole = train(folder, make, tables, **options)
    resumed = train(folder, make, tables, resume_from=str(folder / "checkpoint-3"), **options)
    torch.testing.assert_close([whole, resumed], [expected] * 2, rtol=1e-4, atol=1e-5)


def test_the_manuals_recipe_reaches_stocks_weights_with_the_trainers_own_optimizer(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, learning_rate=0.01, adam_epsilon=1e-3)
    model = run_recipe("trainers.md", "Hugging Face", model=t5(), arguments=arguments, samples=samples_for(t5))["model"]
    transformers.Trainer(stock := t5(), arguments, train_dataset=samples_for(t5)).train()
    assert len(te.table_parameters(model)) == 3 and not torch.equal(stock.shared.weight, t5().shared.weight)
    loaded = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "checkpoint-6")
    for found in (model, loaded):
        torch.testing.assert_close(found.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)


@scenario(["gloo2"])
def two_ranks_with_clipping_reach_stocks_weights(world):
    options = {"max_grad_norm": 0.3, "per_device_train_batch_size": 2, "max_steps": 3, "save_strategy": "no"}
    with as_under_torchrun(world), shared_folder() as folder:
        for make, tables in [(bert, "rule"), (t5, "sparse")]:
            found = train(folder, make, tables, placement=world.placement, **options)
            torch.testing.assert_close(found, train(folder, make, **options), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", worlds.cases(globals()))
def test_on_two_ranks(case, check_scenario):
    pytest.importorskip("accelerate")
    check_scenario(case)


def test_gemmas_scaled_embedding_keeps_its_forward():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    config = transformers.Gemma3TextConfig(vocab_size=20, num_attention_heads=2, num_key_value_heads=1, **sizes)
    stock = transformers.Gemma3TextModel(config)
    model = te.convert(copy.deepcopy(stock), sparse=True)
    for one in (stock, model):
        one(torch.tensor([[3, 14, 3]])).last_hidden_state.sin().sum().backward()
        torch.optim.SGD(one.parameters(), RATE).step()
    assert isinstance(model.embed_tokens, te.Embedding)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("size", "device"),
    [(24, "cpu"), (12, "cpu"), pytest.param(24, "xla", marks=[pytest.mark.xla, pytest.mark.exhaustive])],
)
@pytest.mark.parametrize(
    "options", [{}, {"sparse": True}, {"optimizer": te.Adagrad()}], ids=["dense", "sparse", "rule"]
)
def test_a_table_resizes(size, device, options):
    results = []
    for model in (bert(), te.convert(bert(), **options)):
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


def test_resizing_keeps_a_tied_head_and_saves(tmp_path):
    transformers = pytest.importorskip("transformers")
    results = []
    for prepare in (lambda model: model, with_a_drop_in, with_a_sparse_table):
        config = bert().config
        model = prepare(transformers.BertForMaskedLM(config))
        model.resize_token_embeddings(24)
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        te.save(model, tmp_path)
        te.load(model, tmp_path)
        results.append(model(torch.tensor([[23, 3]])).logits)
    torch.testing.assert_close(results[1:], results[:1] * 2)


def with_a_sparse_table(model):
    return te.convert(model, sparse=True, parameters=["cls.predictions.decoder.weight"])


def with_a_drop_in(model):
    stock = model.get_input_embeddings()
    model.set_input_embeddings(te.Embedding.from_pretrained(stock.weight, freeze=False, padding_idx=stock.padding_idx))
    model.tie_weights()
    return model
