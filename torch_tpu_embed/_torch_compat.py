"""Every call to a private part of torch. tests/test_torch_compat.py fails if a new torch changes one.

The members that torch means subclasses of `nn.Module` to use, such as `_parameters` and `_apply`, are not here.
"""

import datetime
import functools
import operator
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map, tree_map_only

__all__ = ["tree_map", "tree_map_only"]

Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=Tensor)


def never_compiled(function: Function) -> Function:
    """Makes `torch.compile` run a function as it is.

    Importing dynamo takes a second and 100 MB. `torch.compiler.disable` would do that at once, and torch's lazy form
    at the first call, but nothing can be compiling in a process that has not imported it.
    """
    hidden = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        may_compile = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (hidden if may_compile else function)(*args, **kwargs)

    return cast(Function, not_compiled_alone(call))


def not_compiled_alone(function: Function) -> Function:
    """Keeps `torch.compile` from compiling a function by itself. Unlike `never_compiled`, it adds no wrapper."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)  # type: ignore[call-arg]
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def not_compiled_inside(function: Function) -> Function:
    """As `not_compiled_alone`, for the functions that it calls too."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)  # type: ignore[call-arg]
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def default_device() -> torch.device:
    """`torch.get_default_device` raises after `set_default_device(None)`, and for XLA before torch-xla is imported."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), torch.device("cpu"))


def inference_mode(is_enabled: bool) -> Any:
    """`torch.inference_mode` in C code, which Ctrl-C cannot cut short. Its exit restores the grad mode too."""
    return torch._C._InferenceMode(is_enabled)


def without_autocast() -> Any:
    """As `inference_mode`, for `torch.autocast(enabled=False)` on every device. It starts when it is made."""
    return torch._C._DisableAutocast()


def thread_modes() -> tuple[bool, Sequence[Any], int]:
    """The grad mode, the function modes and the number of dispatch modes, for `restore_thread_modes`."""
    functions = torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    return torch.is_grad_enabled(), functions, torch._C._len_torch_dispatch_stack()


def restore_thread_modes(modes: tuple[bool, Sequence[Any], int], error: BaseException) -> None:
    """Leaves the modes that have been entered since, and whose `__exit__` `error` kept from running."""
    # A generator's context exits when it is freed. The traceback would put that off, into the user's code.
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_name not in ("__enter__", "__exit__"):
        entry = entry.tb_next
    traceback.clear_frames(entry)
    is_grad_enabled, functions, dispatch_count = modes
    torch.set_grad_enabled(is_grad_enabled)
    # torch 2.9 crashes if it pops a mode that nothing else refers to, so the loop holds each.
    for _ in _get_current_dispatch_mode_stack()[dispatch_count:]:
        torch._C._pop_torch_dispatch_stack(None)
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in functions:
        torch._C._push_on_torch_function_stack(mode)


def library_path() -> str:
    """The shared library through which all of torch's others are loaded."""
    return str(torch._C.__file__)


# Autograd


# Whether a backward on an accelerator runs on torch's own threads. Ctrl-C cannot keep these C functions from running.
uses_backward_threads = torch._C._is_multithreading_enabled
use_backward_threads = torch._C._set_multithreading_enabled


def current_backward() -> int | None:
    """A number for the `backward` call that is running, if one is."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def backward_will_reach(node: Any) -> bool:
    """Whether the running backward will execute a node. It raises for a leaf that `autograd.grad` asked for."""
    return bool(torch._C._will_engine_execute_node(node))  # type: ignore[attr-defined]


def backward_keeps_graph() -> bool:
    """Whether the running backward was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())  # type: ignore[attr-defined]


def is_in_function_forward() -> bool:
    """Whether an `autograd.Function`'s forward is running. Unlike `no_grad`, it turns off forward gradients too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


# Tensors


# A context in which `__torch_function__` of tensor subclasses is not called.
without_subclass_overrides: Any = torch._C.DisableTorchFunctionSubclass
# `nn.Module.to` asks the first before it assigns `.data`. The second is `GradScaler`'s op.
can_assign_data = torch._has_compatible_shallow_copy_type
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_


def as_subclass(kind: type[Subclass], tensor: Tensor) -> Subclass:
    """An alias of `tensor` of another class. Unlike `Tensor.as_subclass`, it is no view."""
    return Tensor._make_subclass(kind, tensor)


def without_memory(kind: type[Subclass], shape: Sequence[int], **options: Any) -> Subclass:
    """A tensor of a subclass that has a shape, a dtype and a device. Asking for its address raises."""
    tensor = Tensor._make_wrapper_subclass(kind, shape, storage_size=0, **options)  # type: ignore[arg-type]
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def check_data_assignments(check: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Calls `check(tensor, source)` before `tensor.data = source`, if either has a `__torch_dispatch__`.

    torch shows that statement to no subclass of `source`. The check holds while the result lives.
    """
    op, key = torch.ops.aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"
    original = torch.library.get_kernel(op, key)

    @not_compiled_inside
    def kernel(keys: Any, tensor: Tensor, source: Tensor) -> bool:
        check(tensor, source)
        return original.call_boxed(keys, tensor, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, key, with_keyset=True)
    return library


def as_parameter(tensor: Tensor, requires_grad: bool) -> nn.Parameter:
    """Makes a tensor of a subclass count as a Parameter, as `nn.Parameter` does with a detached one."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return cast(nn.Parameter, tensor.requires_grad_(requires_grad))


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Exchanges the values and classes of two tensors. `tensor` keeps its hooks, and what refers to it stays valid.

    `torch.utils.swap_tensors` would drop the hooks, and refuses while a view or a weak reference lives.
    """
    with without_subclass_overrides():
        hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        torch._C._swap_tensor_impl(tensor, other)  # type: ignore[attr-defined]
        tensor.__class__, other.__class__ = other.__class__, tensor.__class__
        for name, registered in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks):
            if registered is not None:
                setattr(tensor, name, registered)


@functools.cache
def written_arguments(op: Any) -> dict[int, str]:
    """By position, the names of the arguments that an operator changes. Collectives do not say, so all of theirs."""
    arguments = enumerate(op._schema.arguments)
    return {
        at: one.name for at, one in arguments if op.namespace == "c10d" or (one.alias_info and one.alias_info.is_write)
    }


def operands(args: Iterable[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among an operator's arguments. Those nest only one list deep, and pytrees take ten times as long."""
    lists = [one if isinstance(one, list | tuple) else (one,) for one in (*args, *kwargs.values())]
    return [one for entries in lists for one in entries if isinstance(one, Tensor)]


def map_operands(
    function: Callable[[Any], Any], args: Iterable[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    return [_mapped(function, one) for one in args], {name: _mapped(function, one) for name, one in kwargs.items()}


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Unlike `tree_map`, it leaves no cycle of references, which would keep whole tables alive."""
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(_mapped(function, one) for one in value)
    return function(value) if isinstance(value, Tensor) else value


def wait_for_collective(op: Any, result: Any) -> None:
    """A collective's operator returns before it has written its tensors. Its last result is the work that will."""
    if getattr(op, "namespace", None) == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        if isinstance(work, torch.ScriptObject):
            torch.distributed.Work.unbox(work).wait()


def is_xla(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_xla  # type: ignore[attr-defined]


def with_functionalization(work: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs `work(args, kwargs)` in `__torch_dispatch__` on XLA, whose tensors expect functionalization.

    torch turns that off there, and has unwrapped the ordinary arguments. If there were any, it will wrap the results.
    """

    def is_unwrapped(value: Any) -> bool:
        return type(value) in (Tensor, nn.Parameter) and value.is_xla and not torch._is_functional_tensor(value)

    were_unwrapped = any(map(is_unwrapped, operands(args, kwargs)))
    wrapped = map_operands(lambda one: torch._to_functional_tensor(one) if is_unwrapped(one) else one, args, kwargs)
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        result = work(*wrapped)
        return _mapped(inside_functional, result) if were_unwrapped else result


def without_functionalization() -> Any:
    """A context in which an op's XLA arguments reach `__torch_dispatch__` as they are."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, True)


def inside_functional(tensor: Tensor) -> Tensor:
    """What functionalization has wrapped as `tensor`, if it has. On XLA that is an immutable value."""
    if type(tensor) not in (Tensor, nn.Parameter) or not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that `tensor` is a view of, if any."""
    return tensor._base


def counting_writes() -> Any:
    """A context in which views share their count of writes, as they do everywhere but in `__torch_dispatch__`."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def write_count(tensor: Tensor) -> int:
    """A number that changes whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def assert_true(condition: Tensor, message: str) -> None:
    """Raises RuntimeError unless a scalar is true. An exported program keeps the check."""
    torch._assert_async(condition, message)


def write_counter(tensor: Tensor) -> Tensor:
    """An empty tensor whose `write_count` follows that of `tensor`, and which does not keep its memory alive."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def is_freed(tensor: Tensor) -> bool:
    """Whether a plain CPU tensor's storage was resized to end before its last element. Most ops crash on one."""
    if type(tensor) is not Tensor or not tensor.is_cpu or not torch._C._has_storage(tensor):
        return False
    if tensor.is_contiguous() and not tensor.storage_offset() and tensor.untyped_storage().nbytes() >= tensor.nbytes:
        return False
    strides = tensor.stride()
    last = tensor.storage_offset() + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    is_short = tensor.untyped_storage().nbytes() < (last + 1) * tensor.element_size()
    return is_short and tensor.numel() > 0 and not tensor._is_zerotensor()


def raw_coo_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse COO tensor, without coalescing it."""
    return tensor._indices(), tensor._values()


def observing_operators(observe: Callable[[str, Sequence[Any], dict[str, Any], Any], None]) -> Any:
    """A context in which `observe(name, arguments, keywords, result)` follows each ATen operator."""

    class Observer(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            """Later versions of torch would otherwise import dynamo, which takes a second."""
            return False

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            observe(func.overloadpacket.__name__, args, kwargs or {}, result)
            return result

    return Observer()


# Tracers and transforms


def is_fx_tracing() -> bool:
    return bool(torch.fx._symbolic_trace.is_fx_symbolic_tracing())


def function_transforms() -> list[str]:
    """The kinds of the `torch.func` transforms that are running, such as "Vmap" and "Grad"."""
    return [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]


def is_transformed(tensor: Tensor) -> bool:
    """Whether a `torch.func` transform has wrapped the tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


# Modules, optimizers and process groups


def rebind_load_hooks(module: nn.Module) -> None:
    """Makes the `load_state_dict` hooks that were copied from another module receive this one."""
    for hook in module._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(module)  # type: ignore[attr-defined]


def load_hooks(module: nn.Module) -> Iterable[Callable[..., None]]:
    """The hooks that `_load_from_state_dict` starts with. They take its arguments."""
    return module._load_state_dict_pre_hooks.values()


def without_load_hooks(module: nn.Module) -> Any:
    """A stand-in that shares the module's Parameters and buffers. Other threads still see the module's hooks."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), _load_state_dict_pre_hooks={})
    return stand_in


def module_metadata(state_dict: Any) -> dict[str, dict[str, Any]] | None:
    """What a state dict records about each module, such as its version, by the module's path."""
    return getattr(state_dict, "_metadata", None)


def set_module_metadata(state_dict: Any, metadata: dict[str, dict[str, Any]]) -> None:
    state_dict._metadata = metadata


def compiled_child_name(module: nn.Module) -> str | None:
    """The name under which a `torch.compile` wrapper holds its module, if `module` is such a wrapper."""
    return "_orig_mod" if "_orig_mod" in module._modules else None


def optimizer_hooks(optimizer: torch.optim.Optimizer, event: str) -> Iterable[Callable[..., Any]]:
    """The hooks for `event`: "state_dict_pre", "state_dict_post", "load_state_dict_pre" or "load_state_dict_post"."""
    return getattr(optimizer, f"_optimizer_{event}_hooks").values()


def run_around_step(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Makes `before` an optimizer's last step pre-hook, and `after` its first post-hook.

    From a global pre-hook this already counts for the step that is starting.
    """
    optimizer._optimizer_step_pre_hooks[-1], optimizer._optimizer_step_post_hooks[-1] = before, after
    optimizer._optimizer_step_pre_hooks.move_to_end(-1)
    optimizer._optimizer_step_post_hooks.move_to_end(-1, last=False)


def state_dict_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The hooks that run after a module's entries are in a state dict, by the number of each."""
    return module._state_dict_hooks


def keep_from_ddp(ddp: Any, names: set[str], *, has_others: bool) -> None:
    """Makes a DDP that is being constructed ignore some Parameters. If it has no others, it reduces an empty one."""
    ddp.parameters_to_ignore |= names
    if not has_others:
        ddp._build_params_for_reducer = functools.partial(_one_empty_parameter, weakref.proxy(ddp))
        ddp._build_debug_param_to_name_mapping = _no_names


def _one_empty_parameter(ddp: Any) -> tuple[list[nn.Parameter], list[bool]]:
    ddp._assign_modules_buffers()
    return [nn.Parameter(torch.empty(0, device=ddp.device))], [False]


def _no_names(parameters: Sequence[Tensor]) -> dict[int, str]:
    return {}


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward is running, if one is."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def end_ddp_join() -> bool:
    """Whether the running DDP is under a `join()` that lets ranks finish early. If so, it is taken out of it.

    torch never does that, so the DDP would seem to be under `join()` for good.
    """
    config = getattr(ddp := running_ddp(), "_join_config", None)
    if config is None or not config.enable or config.throw_on_early_termination:
        return False
    ddp._join_config = config.construct_disabled_join_config()
    return True


def group_timeout(group: Any) -> datetime.timedelta:
    backend = group._get_backend(group._device_types[0])
    return getattr(backend, "wrapped_pg", backend).options._timeout  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
