"""Small models from transformers, built from their configs, against their eager selves."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from xla_utils import Config, Feed, Fetch, _xla, export_stablehlo, place_modules, prune, split_by_core

BLOCKS = 3
SIZES = {"hidden_size": 16, "num_hidden_layers": BLOCKS, "num_attention_heads": 2}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def tokens():
    mask = torch.arange(6) < torch.randint(3, 7, (2, 1))
    return {"input_ids": torch.randint(50, (2, 6)), "attention_mask": mask.long()}


def gpt2(transformers):
    config = transformers.GPT2Config(vocab_size=50, use_cache=False, bos_token_id=0, eos_token_id=0, **SIZES)
    return transformers.GPT2LMHeadModel(config), ["transformer.h"], tokens


def bert(transformers):
    config = transformers.BertConfig(vocab_size=50, intermediate_size=32, **SIZES)
    return transformers.BertForMaskedLM(config), ["bert.encoder.layer"], tokens


def t5(transformers):
    def batch():
        return {**tokens(), "decoder_input_ids": torch.randint(50, (2, 4))}

    config = transformers.T5Config(vocab_size=50, d_kv=8, d_ff=32, num_decoder_layers=BLOCKS, use_cache=False, **SIZES)
    return transformers.T5ForConditionalGeneration(config), ["encoder.block", "decoder.block"], batch


def vit(transformers):
    def batch():
        return {"pixel_values": torch.randn(2, 3, 8, 8)}

    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=8, patch_size=4, intermediate_size=32, **SIZES)
    )
    return model, [name for name, part in model.named_modules() if isinstance(part, torch.nn.ModuleList)], batch


class Case:
    def __init__(self, build):
        transformers = pytest.importorskip("transformers")
        torch.manual_seed(0)
        self.model, stacks, self.batch = build(transformers)
        for parameter in self.model.eval().parameters():  # the initial weights are too small to tell blocks apart
            torch.nn.init.normal_(parameter, std=0.4)
        self.blocks = [f"{stack}.{index}" for stack in stacks for index in range(BLOCKS)]
        self.program = torch.export.export(self.model, (), self.batch())

    def eager(self, batch, replaced=None):
        """The logits and each block's hidden states, with those in `replaced` standing in for the blocks' own."""
        hidden = {}

        def hook(path):
            def record(module, inputs, result):
                first = result[0] if isinstance(result, tuple) else result
                hidden[path] = (replaced or {}).get(path, first)
                return (hidden[path], *result[1:]) if isinstance(result, tuple) else hidden[path]

            return self.model.get_submodule(path).register_forward_hook(record)

        handles = [hook(path) for path in self.blocks]
        logits = self.model(**batch).logits
        for handle in handles:
            handle.remove()
        return logits, hidden


@pytest.fixture(
    scope="module", params=[gpt2, *(pytest.param(build, marks=pytest.mark.exhaustive) for build in (bert, t5, vit))]
)
def case(request):
    return Case(request.param)


def run(pruned, feeds, batch):
    names = [node.name for node in pruned.graph.find_nodes(op="placeholder")][len(feeds) :]
    return pruned(*feeds, *(batch[name] for name in names))[0]


@pytest.mark.filterwarnings("ignore:the graph does not record the order")  # a block of T5 also returns a bias
def test_a_cut_between_any_two_blocks_gives_eagers_values(case):
    batch = case.batch()
    _, hidden = case.eager(batch)
    for first, last in itertools.combinations([None, *case.blocks, "output"], 2):
        fed = {first: torch.randn_like(hidden[first])} if first else {}
        logits, states = case.eager(batch, fed)
        pruned = prune(case.program, Config([Feed(path) for path in fed], [Fetch(last)]))
        assert_close(run(pruned, fed.values(), batch), {**states, "output": logits}[last], **TOLERANCE)
        later = case.blocks[case.blocks.index(last) + 1 :] if last != "output" else []
        assert not [key for key in pruned.state_dict() if key.startswith(tuple(f"{path}." for path in later))]


def split_in_half(case):
    devices = {path: f"xla:{int(2 * index >= len(case.blocks))}" for index, path in enumerate(case.blocks)}
    split = split_by_core(place_modules(case.program, devices), ["xla:0", "xla:1"])
    assert split.state_dict().keys() == case.model.state_dict().keys()
    for path, device in devices.items():
        assert {str(weight.device) for weight in split.get_submodule(path).parameters()} == {device}
    return split


@pytest.mark.xla
def test_a_split_over_two_devices_gives_eagers_values(case):
    batch = case.batch()
    assert_close(split_in_half(case)(**batch).logits.cpu(), case.model(**batch).logits, **TOLERANCE)


@pytest.mark.xla
@pytest.mark.exhaustive
def test_a_split_over_two_devices_gives_eagers_gradients(case):
    batch, gradients = case.batch(), []
    for module in (split_in_half(case), case.model):
        module.zero_grad()
        module(**batch).logits.square().mean().backward()
        for device in ("xla:0", "xla:1"):
            _xla.flush(torch.device(device))
        gradients.append({name: module.get_parameter(name).grad for name, _ in case.model.named_parameters()})
    assert_close(*gradients, check_device=False, **TOLERANCE)


@pytest.mark.xla
@pytest.mark.exhaustive
def test_an_exported_program_serves_other_inputs_and_batch_sizes(case):
    exported = export_stablehlo(case.program, Config(fetches=[Fetch("output")]), [*case.batch().values()], [1, 4])
    first, second = case.batch(), case.batch()
    batch = {name: torch.cat([first[name], second[name]]) for name in first}
    for size in (1, 3):
        part = {name: value[:size] for name, value in batch.items()}
        assert_close(exported(*part.values())[0], case.model(**part).logits, **TOLERANCE)
