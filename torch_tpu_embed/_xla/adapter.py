"""Every call into torch-xla, private ones included. torch-xla is imported on first use."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Op = Any  # torch_xla.core.xla_builder.Op

# Two builds of one kernel hash differently, so replicas that are threads must share one to share a program.
_building = threading.Lock()


@functools.cache
def package() -> Any:
    try:
        import torch_xla
        import torch_xla.core.xla_builder
        import torch_xla.core.xla_model
        import torch_xla.distributed.spmd
        import torch_xla.runtime
    except ImportError as error:
        raise ImportError(_import_problem(error)) from error
    return torch_xla


def _import_problem(error: ImportError) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "torch_xla":
        return "XLA devices need torch-xla: pip install 'torch-tpu-embed[xla]'"
    if "libpython" in str(error):  # conda's Python is linked statically, and keeps its library off the search path
        fix = f"Start Python with LD_LIBRARY_PATH={os.path.join(sys.base_prefix, 'lib')}, if that folder has the file."
    else:
        fix = f"It needs the torch of its own number, and this is {torch.__version__}. The xla extra installs a pair."
    return f"torch-xla is installed, but cannot be imported: {error}. {fix}"


def builder() -> Any:
    return package().core.xla_builder


def current_device() -> torch.device:
    return package().device()


def replica_count() -> int:
    return package().runtime.world_size()


def replica_ordinal() -> int:
    return package().runtime.global_ordinal()


def is_spmd() -> bool:
    return "torch_xla" in sys.modules and package().runtime.is_spmd()


def spmd_host_count() -> int:
    """How many processes run this one SPMD program."""
    return package().runtime.process_count() if is_spmd() else 1


@functools.cache
def tpu_generation() -> str | None:
    """Such as "v5p", or None where XLA's device is not a TPU. torch-xla asks the metadata host on each call."""
    return package()._internal.tpu.get_tpu_type() if package().runtime.device_type() == "TPU" else None


def shares_programs() -> bool:
    """Whether other replicas or hosts trace the same graphs as this one."""
    return replica_count() > 1 or package().runtime.process_count() > 1


def devices_per_program() -> int:
    """How many devices run each graph together, as partitions or as replicas."""
    return device_count() if is_spmd() else replica_count()


def device_count() -> int:
    """The devices of all hosts. Outside SPMD, torch-xla compiles a replica for each, however many of them run."""
    return package().runtime.global_runtime_device_count()


def sync(device: torch.device | None = None) -> None:
    """Runs a device's pending graph. Only here does an in-place update reuse its buffer."""
    if device is None or device == current_device():
        package().sync(wait=True, reset_scope=False)
    else:  # `torch_xla.sync` reaches only this thread's current device.
        package()._XLAC._xla_step_marker(str(device), [], wait=True, reset_scope=False)


@functools.cache
def bfloat16_switches() -> list[str]:
    """The environment variables under which this process stores float32 as bfloat16.

    torch-xla reads them once, and takes some values to mean "off", so a tensor shows whether they are in force.
    """
    names = [name for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16") if os.environ.get(name)]
    if not names:
        return []
    probe = torch.zeros((), dtype=torch.float32, device=current_device())
    return names if "bf16" in package()._XLAC._get_xla_tensors_text([probe]) else []


def may_sync() -> bool:
    """False inside `torch_xla.compile(full_graph=True)`."""
    return bool(package()._XLAC._get_allow_execution())


def is_pending(tensor: Tensor) -> bool:
    """Whether reading `tensor` would have to run a graph."""
    return bool(package()._XLAC._check_tensor_need_materialization([tensor])[0])


@contextlib.contextmanager
def lazily() -> Iterator[None]:
    """Traces the block as one graph, and in eager mode then runs it.

    Run op by op, an update would copy its table, and a manually sharded tensor would abort the process.
    """
    bindings = package()._XLAC
    if eager := bindings._get_use_eager_mode():
        bindings._set_use_eager_mode(False)
    try:
        yield
        if eager:
            sync()
    except BaseException as error:
        if is_spmd():  # A traceback that someone keeps would bring its frames' manual tensors to the next sync.
            traceback.clear_frames(error.__traceback__)
        raise
    finally:
        if eager:
            bindings._set_use_eager_mode(True)


def upload(arrays: Sequence[np.ndarray], device: torch.device, mesh: Any = None) -> list[Tensor]:
    """One transfer for all arrays, each split along its first axis over `mesh` if there is one."""
    tensors = [torch.from_numpy(array) for array in arrays]
    shardings = None
    if mesh is not None:
        spmd = package().distributed.spmd
        shardings = [spmd.ShardingSpec(mesh, by_rows(tensor)).xla_spec(tensor) for tensor in tensors]
    return package()._XLAC._xla_tensors_from_aten(tensors, [str(device)] * len(tensors), shardings)


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A graph parameter with no memory behind it. A graph that reads one can be compiled, but not run."""
    return builder().create_placeholder_tensor(tuple(shape), dtype)


def hlo_proto(tensors: Sequence[Tensor]) -> bytes:
    """The pending graph that computes `tensors`, as a serialized `HloModuleProto`. It marks no donors."""
    return package()._XLAC._get_xla_tensors_hlo_proto(list(tensors))


def kernel(build: Callable[..., Op | Sequence[Op]]) -> Callable[..., list[Tensor]]:
    """Makes a function of XLA ops callable on tensors, as one traced node that is built once per shape.

    Positional arguments are tensors. Keyword arguments are hashable constants.
    """

    @functools.lru_cache(maxsize=1024)
    def computation(shapes: tuple[Any, ...], constants: tuple[Any, ...]) -> Any:
        xb = builder()

        def root(*parameters: Op) -> Op:
            result = build(*parameters, **dict(constants))
            if not isinstance(result, Sequence):
                return result
            return result[0] if len(result) == 1 else xb.Op.tuple(result)

        parameters = [xb.mkshape(xb.Op.from_torch_type(dtype), sizes) for sizes, dtype in shapes]
        with torch.device("cpu"):  # The builder makes its constants on the default device, and reads their memory.
            return xb.create_computation(build.__name__, root, parameters)

    @functools.wraps(build)
    def call(*tensors: Tensor, **constants: Hashable) -> list[Tensor]:
        with _building:
            built = computation(tuple((tuple(t.shape), t.dtype) for t in tensors), tuple(constants.items()))
        return package()._XLAC._xla_user_computation(f"xla::{build.__name__}", list(tensors), built)

    return call


@functools.cache
def exempt_from_replication(is_own: Callable[[Tensor], bool]) -> None:
    """`xm.optimizer_step`, Accelerate and `xm.broadcast_master_param` offer no way to leave a tensor out."""
    model = package().core.xla_model
    fetch, broadcast = model._fetch_gradients, model.collective_broadcast

    @functools.wraps(broadcast)
    def broadcast_others(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        shared = [one for one in tensors if not is_own(one)]
        # torch-xla's collectives take only its own tensors.
        ordinary = [one if type(one.detach()) is Tensor else one.detach().clone() for one in shared]
        if ordinary:
            broadcast(ordinary, *args, **kwargs)
        for tensor, values in zip(shared, ordinary):
            if values is not tensor:
                tensor.detach().copy_(values)

    model._fetch_gradients = lambda optimizer: [one for one in fetch(optimizer) if not is_own(one)]
    model.collective_broadcast = broadcast_others


def replica_all_to_all(tensor: Tensor, replicas: Sequence[int]) -> Tensor:
    """Exchanges equal runs of the first axis between replicas.

    torch-xla orders collectives by adding a number from each result to the next input, so one infinity
    spoils every later collective. This one takes a fresh token and passes none on.
    """
    bindings, device = package()._XLAC, str(tensor.device)
    users_token = bindings._get_all_reduce_token(device)
    bindings._set_all_reduce_token(device, None)
    token = bindings._get_all_reduce_token(device)
    bindings._set_all_reduce_token(device, users_token)
    return bindings._xla_all_to_all(tensor, token, 0, 0, len(replicas), [list(replicas)], False)[0]


ROW_AXIS = "rows"


def by_rows(tensor: Tensor) -> tuple[str | None, ...]:
    return (ROW_AXIS, *[None] * (tensor.ndim - 1))


def mesh_device_ids(mesh: Any) -> list[int]:
    """The devices of a user's mesh, in order, whatever its shape."""
    if not isinstance(mesh, package().distributed.spmd.Mesh):
        raise ValueError(f"mesh must be a torch_xla.distributed.spmd.Mesh. Received: {type(mesh)}")
    check_spmd()
    return np.asarray(mesh.device_ids).reshape(-1).tolist()


def row_mesh(device_ids: Sequence[int]) -> Any:
    """A mesh of one axis, over which rows are sharded."""
    check_spmd()
    return package().distributed.spmd.Mesh(np.array(device_ids), (len(device_ids),), (ROW_AXIS,))


def check_spmd() -> None:
    if not is_spmd():
        raise ValueError("A mesh needs SPMD mode. Call torch_xla.runtime.use_spmd() before making any tensor.")


def use_spmd() -> None:
    package().runtime.use_spmd()


def mark_sharding(tensor: Tensor, mesh: Any, spec: tuple[str | None, ...]) -> None:
    package()._XLAC._xla_mark_sharding(tensor, mesh.get_op_sharding(spec))


def to_shard(tensor: Tensor, mesh: Any) -> Tensor:
    """Enters a manual region. The result must not outlive the traced step, nor reach the host."""
    mark_sharding(tensor, mesh, by_rows(tensor))
    return package()._XLAC._spmd_full_to_shard_shape(tensor)


def from_shards(tensor: Tensor, mesh: Any) -> Tensor:
    """Leaves a manual region, joining the shards along their first axis."""
    bindings = package()._XLAC
    bindings._mark_manual_sharding(
        tensor, bindings.OpSharding([], [], [], package().distributed.spmd.ShardingType.MANUAL)
    )
    shape = (tensor.shape[0] * mesh.size(), *tensor.shape[1:])
    return bindings._spmd_shard_to_full_shape(tensor, mesh.get_op_sharding(by_rows(tensor)), shape, tensor.dtype)
