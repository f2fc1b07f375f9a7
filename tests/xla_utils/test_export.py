from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

from tests.xla_utils import support
from tests.xla_utils.support import export_outputs, result_name, trace, xla_activity
from xla_utils import Config, Exported, Feed, Fetch, _xla, export_stablehlo

pytestmark = pytest.mark.xla

STORED = Path(__file__).parent / "bundle_v1"


class Scorer(nn.Module):
    """The model behind `bundle_v1`, which feeds `table` as "rows" and fetches `truediv`."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 2)
        self.weight = nn.Parameter(torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]))

    def forward(self, ids):
        scores = self.table(ids) @ self.weight
        torch._assert(scores.sum() > 0, "the scores sum to zero")
        return scores / scores.sum()


def export_scorer():
    config = Config([Feed("table", name="rows")], [Fetch("truediv")])
    return export_stablehlo(fx.symbolic_trace(Scorer()), config, (torch.ones(1, 2),))


def check_scorer(exported):
    assert_close(exported(torch.tensor([[2.0, 1.0]])), (torch.tensor([[6.0, 9.0, 12.0]]) / 27,))
    with pytest.raises(RuntimeError, match="the scores sum to zero"):
        exported(torch.zeros(1, 2))


@pytest.fixture(scope="module")
def scorer():
    return export_scorer()


@pytest.fixture
def bundle(scorer, tmp_path):
    scorer.save(tmp_path)
    return tmp_path / "exported.safetensors"


def test_it_survives_save_and_load_without_the_table(scorer, bundle):
    check_scorer(scorer)
    check_scorer(Exported.load(bundle.parent))
    assert support.stored_weights(bundle.parent) == {"weight": [2, 3]}


def test_a_stored_bundle_of_format_1_loads():
    check_scorer(Exported.load(STORED))


def test_a_bundle_from_another_torch_xla_runs_its_stablehlo(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(_xla, "version", lambda: "2.8.0")
        export_scorer().save(tmp_path)
    with xla_activity() as activity:
        check_scorer(Exported.load(tmp_path))
    assert activity.compiles == 2  # one for each call


def test_calls_share_one_compile():
    exported = export_outputs(fx.symbolic_trace(lambda x, scale: x.cos() * scale), torch.ones(7), torch.ones(()))
    with xla_activity() as activity:
        for scale in (0.0, 1.0, 2.5, 1.0):
            x = torch.randn(7)
            assert_close(exported(x, torch.tensor(scale)), (x.cos() * scale,))
    assert (activity.compiles, activity.fallbacks) == (1, [])


@pytest.mark.parametrize("tracer", ["symbolic", "export"])
def test_full_reductions_that_torch_xla_exports_wrongly(tracer):
    def function(x):
        return (
            x / x.sum(),
            x.amax(),
            x.amin(),
            x.mean(),
            F.mse_loss(x, x * 2, reduction="sum"),
            x.var(),
            x.norm(),
        )

    x = torch.rand(2, 3) + 1
    assert_close(export_outputs(trace(tracer, function, x), x)(x * 2), function(x * 2))


def test_dtypes_factories_and_inputs_that_are_written(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 3, dtype=torch.bfloat16)

        def forward(self, x, n):
            n.add_(1)
            return self.linear(x.bfloat16()), x * 0.1, n + torch.arange(3), n > 1, n.int() / 2

    model, x, n = Model(), torch.randn(3, 2, dtype=torch.float64).T, torch.tensor([0, 1, 2**40])
    export_outputs(trace("export", model, x, n.clone()), x, n).save(tmp_path)
    results = Exported.load(tmp_path)(x, n)
    assert n.tolist() == [0, 1, 2**40]
    expected = model(x, n)
    assert_close(results[0], expected[0], atol=0.02, rtol=0.02)
    assert_close(results[1], expected[1], atol=0, rtol=1e-15)
    assert_close(results[2:], expected[2:])


def test_the_indices_of_a_sort_can_index():
    x = torch.randn(4)
    exported = export_outputs(fx.symbolic_trace(lambda x: x.index_select(0, x.sort().indices)), x)
    assert_close(exported(x), (x.sort().values,))


def test_the_result_of_attention_can_be_viewed():
    def attend(x):
        heads = x.view(2, 3, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).contiguous().view(6, 8)

    x = torch.randn(2, 3, 8)
    assert_close(export_outputs(trace("export", attend, x), x)(-x), (attend(-x),))


def test_tied_weights_are_stored_once(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), torch.randn(3, 2)
    model[1].weight = model[0].weight
    export_outputs(fx.symbolic_trace(model), x).save(tmp_path)
    assert_close(Exported.load(tmp_path)(x), (model(x),))
    assert len(support.stored_weights(tmp_path)) == 1


def test_constant_repeated_and_fed_fetches():
    module, x = trace("export", lambda x: x.sin() + torch.ones(2), torch.ones(2)), torch.randn(2)
    assert_close(export_stablehlo(module, Config([], [Fetch("ones")]), ())(), (torch.ones(2),))
    config = Config([Feed("sin")], [Fetch("add"), Fetch("sin"), Fetch("add")])
    assert_close(export_stablehlo(module, config, (x,))(x), (x + 1, x, x + 1))


def test_a_model_on_xla_is_exported_as_it_stands():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval().to("xla"), torch.randn(3, 2).to("xla")
    pending = x * 3
    exported = export_outputs(fx.symbolic_trace(model), x)
    expected = model(x).cpu()
    nn.init.zeros_(model[0].weight)
    (result,) = exported(x)
    assert result.device == x.device
    assert_close(result.cpu(), expected)
    assert_close(pending.cpu(), x.cpu() * 3)


def test_a_transformer():
    model, x = support.encoder(), torch.randn(2, 5, 16)
    module = trace("export", model, x)
    config = Config([Feed(support.layer_nodes(module, "layers.2")[-1].name)], [Fetch(result_name(module))])
    assert_close(export_stablehlo(module, config, (x,))(x), (model.layers[3](x),), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([torch.ones(2, 1)], ValueError, r"'rows' must have shape \[1, 2\], got \[2, 1\]"),
        ([torch.ones(1, 2, dtype=torch.int32)], ValueError, "must have dtype torch.float32, got torch.int32"),
        ([], ValueError, r"one input for each of \['rows'\], got 0"),
        ([[[1.0, 2.0]]], TypeError, "must be a tensor, got list"),
    ],
)
def test_inputs_are_checked(scorer, inputs, error, message):
    with pytest.raises(error, match=message):
        scorer(*inputs)


def test_a_bad_id_raises_instead_of_reading_another_row():
    model = nn.Sequential(nn.Embedding(5, 2))
    exported = export_outputs(fx.symbolic_trace(model), torch.tensor([0]))
    assert_close(exported(torch.tensor([4])), (model(torch.tensor([4])),))
    for bad in (5, -1, 2**32 + 2):
        with pytest.raises(RuntimeError, match=r"out of range: it must be in \[0, 5\)"):
            exported(torch.tensor([bad]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.BatchNorm1d(2)), "keeps no state; call model.eval()"),
        (nn.Sequential(nn.Dropout()), "is random"),
        (lambda x: x.nonzero(), "nonzero.default is not capturable"),
        (lambda x: torch.histc(x), "histc is not capturable"),
        (lambda x: x.size(0), "only tensors can be exported"),
    ],
)
def test_what_cannot_be_served_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        export_outputs(fx.symbolic_trace(model), torch.ones(3, 2))


def test_example_inputs_are_those_of_the_pruned_graph():
    with pytest.raises(ValueError, match=r"one tensor for each of \['x', 'y'\]"):
        export_outputs(fx.symbolic_trace(lambda x, y: x + y), torch.ones(1))


def test_every_damage_is_an_error(bundle):
    whole = bundle.read_bytes()
    flips = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(0, len(whole), 23)]
    for damaged in (b"", whole[:7], whole[: len(whole) // 2], whole[:-1], whole + b"0", *flips):
        bundle.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            Exported.load(bundle.parent)


def test_a_newer_format_and_a_missing_bundle_are_named(bundle):
    bundle.write_bytes(bundle.read_bytes().replace(b'"format_version":"1"', b'"format_version":"3"'))
    with pytest.raises(ValueError, match="format version 3, and this release reads up to 2"):
        Exported.load(bundle.parent)
    with pytest.raises(FileNotFoundError, match="holds no exported.safetensors"):
        Exported.load(bundle.parent / "absent")


def test_a_failed_save_keeps_the_earlier_bundle(scorer, bundle, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        scorer.save(bundle.parent)
    assert list(bundle.parent.iterdir()) == [bundle]
    check_scorer(Exported.load(bundle.parent))


def test_an_example_of_another_size_than_the_graph_holds_warns():
    with pytest.warns(UserWarning, match="fixed axis 0 of input '.*' at 2"):
        export_outputs(trace("export", lambda x: x.view(len(x), -1), torch.ones(2, 3)), torch.ones(4, 3))


def test_operands_are_promoted_as_in_pytorch():
    def function(ids, x, scale):
        mixed = ids.clamp(min=0.5), ids % 2.5, 1.0 - ids, 3 - ids.to(torch.uint8), (ids > 0).exp(), x + scale
        return *mixed, ids.mean(0, dtype=torch.float32), torch.where(ids > 0, ids, 0.5)

    inputs = torch.arange(-2, 4), torch.randn(6).bfloat16(), torch.tensor(1.5)
    assert_close(export_outputs(trace("export", function, *inputs), *inputs)(*inputs), function(*inputs))


def test_a_number_is_written_through_a_mask_or_a_long_index():
    def function(x, ids):
        out = x.clone()
        out[x > 1] = 0.5
        out[ids[:, 0] > 0] = 2.0
        out[:, ids[0, :3] > 0] = -1.0
        return out, x.scatter(1, ids, 7.0)

    example, inputs = ((torch.randn(4, 3) + 1, torch.randint(3, (4, 5))) for _ in range(2))
    assert_close(export_outputs(trace("export", function, *example), *example)(*inputs), function(*inputs))


@pytest.mark.parametrize("tracer", ["symbolic", pytest.param("export", marks=pytest.mark.exhaustive)])
def test_the_final_states_of_an_lstm_have_their_shape(tracer):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(2, 3)

        def forward(self, x):
            _, (hidden, cell) = self.lstm(x)
            return hidden[-1], cell

    model, x = Encoder(), torch.randn(2, 4, 2)
    assert_close(export_outputs(trace(tracer, model, x), x)(x), model(x))
