"""What the tests share: tracing, XLA's counters, and random programs with views and in-place writes."""

import contextlib
import copy
import dataclasses
import json
import types

import safetensors
import torch
from hypothesis import strategies as st
from torch import fx, nn
from torch.utils import _pytree as pytree

from xla_utils import Config, Fetch, export_stablehlo

# On a TPU torch-xla compares every index with every position for these, and its scatters can lose their input.
DENSE_ON_A_TPU = frozenset({"gather", "scatter", "scatter_add", "scatter_reduce", "take"})


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def trace(tracer, model, *inputs):
    if tracer == "symbolic":
        return fx.symbolic_trace(model)
    return torch.export.export(model if isinstance(model, nn.Module) else Function(model), inputs).module()


def nodes(module):
    return {node.name: node for node in module.graph.nodes}


def result_name(module):
    return nodes(module)["output"].all_input_nodes[0].name


def export_outputs(traced, *inputs, **options):
    """A program with all of the graph's own results."""
    count = len(pytree.tree_leaves(traced.graph.output_node().args))
    return export_stablehlo(traced, Config(fetches=[Fetch("output", i) for i in range(count)]), inputs, **options)


def stored_weights(folder):
    """The name and shape of each weight in a saved bundle."""
    with safetensors.safe_open(folder / "exported.safetensors", "pt") as file:
        manifest = json.loads(file.metadata()["manifest"])
        names, codes = manifest["weights"], len(manifest.get("batch_sizes", [None]))
        assert len(file.keys()) == len(names) + 2 * codes  # each code is there in two forms
        return {name: file.get_slice(f"weight.{i}").get_shape() for i, name in enumerate(names)}


@contextlib.contextmanager
def unchanged(module):
    """Fail if the block changes a module's graph, annotations or weights."""

    def snapshot():
        graph = [(n.format_node(), list(n.users), copy.deepcopy(n.meta.get("custom"))) for n in module.graph.nodes]
        return graph, module.code, {k: (v.device, v.tolist()) for k, v in module.state_dict().items()}

    before = snapshot()
    yield
    assert snapshot() == before


@contextlib.contextmanager
def xla_activity(device="xla"):
    """Count compiles and host fallbacks in a block, which must use no `DENSE_ON_A_TPU`. Another device has neither."""
    if device != "xla":
        yield types.SimpleNamespace(compiles=0, fallbacks=[])
        return
    import torch_xla
    from torch_xla.debug import metrics

    torch_xla.sync(wait=True)
    metrics.clear_all()
    activity = types.SimpleNamespace()
    yield activity
    activity.compiles = (metrics.metric_data("CompileTime") or [0])[0]
    activity.fallbacks = metrics.executed_fallback_ops()
    dense = [name for name in metrics.counter_names() if name.removeprefix("xla::").rstrip("_") in DENSE_ON_A_TPU]
    assert not dense, f"on a TPU, torch-xla lowers {dense} to dense comparisons"


# Every value is 4 x 4. None of these saves a tensor that a later write could spoil, except PURE_SAVING.
PURE = {"add": lambda a, b: a + b, "scale": lambda a, b: a * 0.5, "neg": lambda a, b: torch.neg(a)}
PURE_SAVING = {
    "mul": lambda a, b: a.clone() * b.clone(),
    "chain": lambda a, b: torch.tanh(a.clone().sin()).abs() + 0,
    "bare_chain": lambda a, b: -torch.neg(a),
}
VIEWS = {"t": lambda a, b: a.t(), "slice": lambda a, b: a[:], "view": lambda a, b: a.unsqueeze(0).squeeze(0)}
WRITES = {
    "add_": lambda a, b: a.add_(b.clone()),
    "mul_": lambda a, b: a.mul_(1.5),
    "row_": lambda a, b: (a[1].add_(1.0), a)[1],
}
STEPS = PURE | PURE_SAVING | VIEWS | WRITES


@dataclasses.dataclass
class Program:
    """Steps of (operator, operand, operand), and the values to return, as positions among earlier values."""

    steps: list
    returned: list

    def module(self):
        return RandomModule(self)


class RandomModule(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.weight = nn.Parameter(torch.linspace(-1, 1, 16).reshape(4, 4))

    def forward(self, x, y):
        values = [x + self.weight, y * 2]
        for name, a, b in self.program.steps:
            values.append(STEPS[name](values[-1 - a % len(values)], values[-1 - b % len(values)]))
        return tuple(values[-1 - index % len(values)] * 1 for index in self.program.returned)


_position = st.integers(0, 5)
programs = st.builds(
    Program,
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), _position, _position), min_size=4, max_size=12),
    st.lists(_position, min_size=1, max_size=3),
)


def random_inputs(device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(4, 4, generator=generator).to(device).requires_grad_() for _ in range(2)]


def with_gradients(results, leaves):
    """The results and their gradients, on the host, with zeros for a leaf that is not used."""
    loss = sum(result.cpu().square().sum() for result in results)
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if leaves else ()
    gradients = [torch.zeros(leaf.shape) if g is None else g for leaf, g in zip(leaves, gradients)]
    return [value.detach().cpu() for value in (*results, *gradients)]


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).eval()
    for parameter in model.parameters():  # the layers start as copies of one another
        nn.init.normal_(parameter, std=0.3)
    return model


def layer_nodes(module, path):
    return [n for n in module.graph.nodes if any(p == path for p, _ in n.meta.get("nn_module_stack", {}).values())]
