"""Each private call into torch still does what the library needs, and no other file makes one."""

import ctypes
import datetime
import re
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.distributed.worlds import LOOPBACK
from tests.support.devices import ROOT
from torch_tpu_embed import _torch_compat as compat
from torch_tpu_embed._tensors import wrapper


def test_no_other_file_uses_a_private_name_of_torch():
    private = re.compile(r"\b(torch|Tensor|nn|dist)(\.\w+)*\._[a-zA-Z]\w*|\w\._(version|base|metadata)\b")
    files = [path for path in (ROOT / "torch_tpu_embed").rglob("*.py") if path.name != "_torch_compat.py"]
    assert [(path.name, found[0]) for path in files for found in private.finditer(path.read_text())] == []


def test_every_call_has_a_test():
    public = {name: value for name, value in vars(compat).items() if not name.startswith("_")}
    own = [name for name, value in public.items() if getattr(value, "__module__", "") == compat.__name__]
    text = (ROOT / "tests" / "test_torch_compat.py").read_text()
    assert [name for name in own if callable(getattr(compat, name)) and f"compat.{name}(" not in text] == []


def test_a_write_counter_follows_a_tensor_and_holds_no_memory():
    tensor = torch.ones(3)
    counter = compat.write_counter(tensor)
    before = compat.write_count(counter)
    tensor[1:].zero_()
    assert compat.write_count(counter) != before and counter.untyped_storage().nbytes() == 0


def test_only_a_tensor_that_lost_its_memory_is_freed():
    seen = []
    for view, needed in [(torch.ones(3)[1:], 12), (torch.ones(4, 6).T[1:4:2], 88), (torch.ones(()).expand(5, 2), 4)]:
        for size in (needed, needed - 1, 0):
            view.untyped_storage().resize_(size)
            freed = compat.is_freed(view)  # A failed assertion would print the tensor, and crash.
            assert freed == (size < needed)
    sound = [torch.ones(3), torch.ones(0), torch.ones(3).to_sparse(), torch.ones(3, device="meta")]
    assert not any(map(compat.is_freed, [*sound, torch._efficientzerotensor(3)]))
    torch.vmap(lambda x: seen.append(compat.is_freed(x)) or x)(torch.ones(2, 3))
    assert seen == [False]


def test_tracers_and_transforms_are_seen():
    seen = []

    def note(x):
        is_transformed = isinstance(x, torch.Tensor) and compat.is_transformed(x)
        seen.append((compat.is_fx_tracing(), compat.function_transforms(), is_transformed))
        return x.sum()

    note(torch.ones(2))
    torch.fx.symbolic_trace(note)
    torch.vmap(torch.func.grad(note))(torch.ones(2))
    assert seen == [(False, [], False), (True, [], False), (False, ["Vmap", "Grad"], True)]


def test_not_compiled_alone():
    graphs = []

    def double(x):
        return 2 * x

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def call(x):
        for _ in range(2):  # A break in a loop makes dynamo go on to the functions that are called.
            torch._dynamo.graph_break()
            x = double(x)
        return x

    compat.not_compiled_alone(double)
    assert call(torch.ones(())) == 4 and graphs == []


def test_not_compiled_inside():
    graphs = []

    def double(x):
        return 2 * x

    def outer(x):
        return double(x)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def call(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = outer(x)
        return x

    compat.not_compiled_inside(outer)
    assert call(torch.ones(())) == 4 and graphs == []


def test_never_compiled():
    inner = compat.never_compiled(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: inner(x) + 2 * torch.compiler.is_compiling(), backend="eager")(torch.zeros(())) == 2


def test_assert_true():
    compat.assert_true(torch.tensor(True), "never shown")
    with pytest.raises(RuntimeError, match="it is false"):
        compat.assert_true(torch.tensor(False), "it is false")


def test_is_profiling():
    with torch.profiler.profile():
        assert compat.is_profiling()
    assert not compat.is_profiling()


def test_default_device(monkeypatch):
    # `set_default_device(None)` leaves this state such that `torch.get_default_device` raises in every later test.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())
    torch.set_default_device("meta")
    try:
        with torch.device("cpu"):
            assert compat.default_device().type == "cpu"
        assert compat.default_device().type == "meta"
    finally:
        torch.set_default_device(None)
    assert compat.default_device().type == "cpu"


def test_inference_mode_restores_the_grad_mode():
    with compat.inference_mode(True):
        assert torch.ones(1).is_inference()
        with compat.inference_mode(False):
            assert torch.is_grad_enabled() and not torch.ones(1).is_inference()
        assert not torch.is_grad_enabled()
    with compat.inference_mode(False):
        torch.set_grad_enabled(False)
    assert torch.is_grad_enabled()


def test_without_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        with compat.without_autocast():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.bfloat16


def test_thread_modes_are_restored():
    with torch.device("meta"):
        modes, seen = compat.thread_modes(), []
        for mode in (torch.no_grad(), torch.overrides.BaseTorchFunctionMode()):
            mode.__enter__()
        torch._C._push_on_torch_dispatch_stack(compat.observing_operators(lambda *call: seen.append(call)))
        compat.restore_thread_modes(modes, KeyboardInterrupt())
        assert compat.thread_modes() == modes and torch.ones(1).is_meta and not seen


def test_current_backward():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(compat.current_backward()))
    leaf.backward()
    leaf.backward()
    assert compat.current_backward() is None and None not in seen and seen[0] != seen[1]


def test_backward_threads():
    with torch.autograd.set_multithreading_enabled(False):
        assert not compat.uses_backward_threads()
        compat.use_backward_threads(True)
        assert torch.autograd.is_multithreading_enabled()


def test_backward_keeps_graph():
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(compat.backward_keeps_graph()))
    leaf.backward(retain_graph=True)
    leaf.backward()
    assert seen == [True, False]


def test_is_in_function_forward():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return compat.is_in_function_forward()

    assert Probe.apply()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not compat.is_in_function_forward()


def test_backward_will_reach():
    seen, (wanted, other) = [], torch.ones(2).unbind()
    product = wanted.clone().requires_grad_() * other.clone().requires_grad_()
    nodes = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: seen.extend(compat.backward_will_reach(node) for node in nodes))
    product.backward(inputs=[nodes[0].variable], retain_graph=True)
    assert seen == [True, False]
    with pytest.raises(RuntimeError, match="leaf node"):
        torch.autograd.grad(product, nodes[0].variable)


class Refusing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *arguments, **keywords):
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


class Plain(torch.Tensor):
    pass


def test_subclasses():
    values = torch.ones(2)
    alias = compat.as_subclass(Plain, values)
    assert type(alias) is Plain and alias.data_ptr() == values.data_ptr() and compat.view_base(alias) is None
    with compat.without_subclass_overrides():
        empty = compat.without_memory(Refusing, (2**40, 8), dtype=torch.bfloat16, device="cpu")
        assert (empty.shape, empty.dtype) == ((2**40, 8), torch.bfloat16)
        with pytest.raises(RuntimeError, match="data pointer"):
            empty.data_ptr()
    assert isinstance(compat.as_parameter(alias, True), nn.Parameter) and alias.requires_grad


def test_swap_contents_keeps_hooks_and_references():
    parameter, seen = nn.Parameter(torch.ones(2)), []
    parameter.register_hook(seen.append)
    parameter.register_post_accumulate_grad_hook(seen.append)
    view, reference = parameter.detach()[:1], weakref.ref(parameter)
    compat.swap_contents(parameter, compat.as_subclass(Plain, torch.zeros(3)).requires_grad_())
    parameter.sum().backward()
    assert type(reference()) is Plain and parameter.shape == (3,) and len(seen) == 2 and view.tolist() == [1]


def test_written_arguments():
    aten = torch.ops.aten
    assert compat.written_arguments(aten.add.Tensor) == {} and compat.written_arguments(aten.add.out) == {3: "out"}
    assert compat.written_arguments(aten._foreach_add_.List) == {0: "self"}
    assert compat.written_arguments(torch.ops.c10d.broadcast_.default)[0] == "tensors"


def test_operands():
    a, b, c = torch.arange(3).unbind()
    assert compat.operands((a, 7, [None, b]), {"out": c}) == [0, 1, 2]
    assert compat.map_operands(str, (7, [None, b]), {"out": c}) == ([7, [None, "tensor(1)"]], {"out": "tensor(2)"})


def dispatching(work, device="cpu"):
    """A tensor whose every operator gives `work(*arguments)`."""

    class Dispatching(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return work(*args)

    return compat.without_memory(Dispatching, (2,), device=device)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_check_data_assignments(mode):
    """torch takes one check at a time, so the library's own is set aside."""
    seen, tensor, source = [], torch.ones(2), dispatching(lambda *_: True)
    wrapper._DATA_CHECK._destroy()
    library = compat.check_data_assignments(lambda *pair: seen.append(list(map(id, pair))))
    try:
        with mode():
            tensor.data = torch.zeros(3)
            assert tensor.shape == (3,) and not seen
            tensor.data = source
    finally:
        library._destroy()
        wrapper._DATA_CHECK = compat.check_data_assignments(wrapper._before_data_assignment)
    assert seen == [[id(tensor), id(source)]]


def test_counting_writes():
    whole = torch.ones(2)

    def write(_):
        with compat.counting_writes():
            return whole[:1].zero_().clone()

    before = compat.write_count(whole)
    dispatching(write).neg()
    assert compat.write_count(whole) != before


@pytest.mark.xla
def test_functionalization_on_xla():
    values, seen = torch.arange(2.0, device="xla"), []

    def flip(_, other):
        seen.append(torch._is_functional_tensor(other))
        return compat.with_functionalization(lambda args, _: args[0].view(1, 2).flip(1)[0], [other], {})

    assert dispatching(flip, "xla:0").add(values).tolist() == [1, 0]
    with compat.without_functionalization():
        result = dispatching(flip, "xla:0").add(values)
    assert seen == [False, True] and result.tolist() == [1, 0]
    inner = compat.inside_functional(values)
    assert compat.is_xla(inner) and not compat.is_xla(values.cpu()) and not torch._is_functional_tensor(inner)
    assert compat.inside_functional(values) is inner is not compat.inside_functional(values.add_(1))


def test_unscale_gradients():
    gradients, found = [torch.ones(1), torch.tensor([torch.inf])], torch.zeros(1)
    compat.unscale_gradients(gradients, found, torch.tensor(0.5))
    assert gradients[0] == 0.5 and found == 1


def test_can_assign_data():
    assert compat.can_assign_data(torch.ones(1), torch.ones(2).double())
    assert not compat.can_assign_data(torch.ones(1), torch.ones(1, device="meta"))


def test_views_and_writes():
    whole = torch.ones(3)
    before = compat.write_count(whole)
    assert compat.view_base(whole[1:].zero_()) is whole and compat.write_count(whole) != before


def test_raw_coo_entries():
    indices, values = compat.raw_coo_entries(torch.sparse_coo_tensor([[1, 1]], [3, 4], (2,), check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [3, 4])


def test_rebind_load_hooks():
    seen, old, new = [], nn.Identity(), nn.Identity()
    old.register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    new.__dict__.update(old.__dict__)
    compat.rebind_load_hooks(new)
    new.load_state_dict({})
    assert seen == [new]


def test_load_hooks_can_be_run_apart_from_a_load():
    seen, module = [], nn.Identity()
    module.register_load_state_dict_pre_hook(lambda *arguments: seen.append(arguments))
    compat.without_load_hooks(module).load_state_dict({})
    assert not seen
    for hook in compat.load_hooks(module):
        hook({}, "", {}, True, [], [], [])
    module.load_state_dict({})
    assert seen == [(module, {}, "", {}, True, [], [], [])] * 2


def test_module_metadata():
    state = nn.Sequential(nn.BatchNorm1d(1)).state_dict()
    assert compat.module_metadata(state)["0"]["version"] == 2 and compat.module_metadata({}) is None
    seen, module, given = [], nn.Identity(), type(state)()
    module.register_load_state_dict_pre_hook(lambda _, state, prefix, metadata, *rest: seen.append(metadata))
    compat.set_module_metadata(given, {"": {"mark": 1}})
    module.load_state_dict(given)
    assert seen == [{"mark": 1}]


def test_compiled_child_name():
    module = nn.Linear(1, 1)
    wrapper = torch.compile(module, backend="eager")
    assert wrapper.get_submodule(compat.compiled_child_name(wrapper)) is module
    assert compat.compiled_child_name(module) is None


@pytest.mark.parametrize("event", ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"])
def test_optimizer_hooks(event):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    getattr(optimizer, f"register_{event}_hook")(print)
    assert list(compat.optimizer_hooks(optimizer, event)) == [print]


def test_run_around_step_counts_for_the_step_that_is_starting():
    optimizer, seen = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_pre_hook(lambda *_: seen.append("user's pre"))
    optimizer.register_step_post_hook(lambda *_: seen.append("user's post"))
    hooks = (lambda *_: seen.append("before")), (lambda *_: seen.append("after"))
    with register_optimizer_step_pre_hook(lambda *_: compat.run_around_step(optimizer, *hooks)):
        optimizer.step()
    assert seen == ["user's pre", "before", "after", "user's post"]


def test_state_dict_hooks():
    module = nn.Identity()
    compat.state_dict_hooks(module)[-1] = lambda _, state, *rest: state.update(added=1)
    assert module.state_dict() == {"added": 1}


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    timeout = datetime.timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_group_timeout(group):
    assert compat.group_timeout(group).total_seconds() == 77


@pytest.mark.parametrize("names", [{"0.weight"}, {"0.weight", "0.bias"}])
def test_ddp_ignores_what_it_is_told_while_it_registers_the_model(group, names):
    def on_registration(parent, *_):
        compat.keep_from_ddp(parent, names, has_others=len(names) == 1)

    model = nn.Sequential(nn.Linear(3, 1))
    with register_module_module_registration_hook(on_registration):
        ddp = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        ddp(torch.ones(3)).backward()
    assert ddp._get_ddp_logging_data()["total_parameter_size_bytes"] == 4 * (2 - len(names))


def test_wait_for_collective(group):
    waits, op = [], torch.ops.c10d.broadcast_.default
    result = op([torch.ones(1)], group.boxed(), 0, 0, True, -1)
    with mock.patch.object(dist.Work, "wait", lambda work: waits.append(work)):
        compat.wait_for_collective(op, result)
        compat.wait_for_collective(torch.ops.aten.add.Tensor, torch.ones(1))
    assert [isinstance(work, dist.Work) for work in waits] == [True]


def test_running_ddp(group):
    ddp, seen = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), process_group=group), []
    ddp.module.register_forward_hook(lambda *_: seen.append(compat.running_ddp()))
    ddp(torch.ones(1))
    assert seen == [ddp] and compat.running_ddp() is None


def test_end_ddp_join(group):
    class Asking(nn.Linear):
        def forward(self, _):
            return compat.end_ddp_join()

    ddp = nn.parallel.DistributedDataParallel(Asking(1, 1)).requires_grad_(False)
    with torch.no_grad():
        assert not compat.end_ddp_join() and not ddp(0)
        ddp.join(throw_on_early_termination=True)
        assert not ddp(0)
        ddp.join()
        assert ddp(0) and not ddp(0)


def test_tree_maps():
    assert compat.tree_map(str, {"a": [1, (2,)]}) == {"a": ["1", ("2",)]}
    assert compat.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]


def test_observing_operators():
    seen, values = [], torch.ones(2)
    with compat.observing_operators(lambda *call: seen.append(call)):
        result = values.add(values, alpha=2)
    ((name, arguments, keywords, observed),) = seen
    assert (name, keywords) == ("add", {"alpha": 2}) and arguments[0] is values and observed is result


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")
def test_library_path():
    assert ctypes.CDLL(compat.library_path()).GOMP_parallel
