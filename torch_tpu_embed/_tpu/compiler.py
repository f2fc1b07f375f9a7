"""The TPU compiler, through jax's ahead-of-time route. Every private call into jax is here.

It loads libtpu, which aborts on some input: use it only in a process that has `OFFLINE` in its environment.
"""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from torch_tpu_embed._tpu import hlo
from torch_tpu_embed._tpu.report import Report
from torch_tpu_embed._tpu.topology import Topology

# No TPU is opened or locked, no cloud metadata host is asked for one, and libtpu writes no logs.
OFFLINE = {
    "PJRT_DEVICE": "CPU",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5p-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_UNITS = "BKMGTP"
_SIZE = rf"([\d.]+[{_UNITS}])"


def parameter_shapes(proto: bytes) -> list[tuple[int, ...]]:
    """The shape of each parameter of a serialized `HloModuleProto`."""
    from jax._src.lib import xla_client

    return [shape.dimensions() for shape in xla_client.XlaComputation(proto).program_shape().parameter_shapes()]


def compile_step(
    proto: bytes, donors: Collection[int], tables: Collection[tuple[int, int]], topology: Topology, chips: int = 1
) -> Report:
    """Compiles a serialized `HloModuleProto`, partitioned over `chips`.

    `donors` are the numbers of the parameters whose memory the outputs may take. `tables` has the elements and
    the bytes, on one chip, of each array that should be updated in place.
    """
    from jax.errors import JaxRuntimeError

    known: dict[str, Any] = {"topology": str(topology), "chips": chips, "table_bytes": sum(size for _, size in tables)}
    try:
        executable = _compile(_with_donors(proto, donors), topology, chips)
    except JaxRuntimeError as error:
        if (shortage := _shortage(str(error))) is None:
            raise
        return Report(**known, **shortage, fits=False, in_place=None)
    text, memory = executable.hlo_modules()[0].to_string(), executable.get_compiled_memory_stats()
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Report(
        **known,
        fits=True,
        in_place=not hlo.arrays_built(text, {elements for elements, _ in tables}.__contains__),
        bytes_per_chip=arrays + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        temp_bytes=memory.temp_size_in_bytes,
        collectives=hlo.collective_bytes(text),
        hlo=text,
    )


def _with_donors(proto: bytes, donors: Collection[int]) -> bytes:
    """The module as StableHLO. Like torch-xla, it marks donors and leaves their pairing to the compiler."""
    from jax._src.interpreters import mlir
    from jax._src.lib import _jax

    ir: Any = mlir.ir
    with mlir.make_ir_context():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(proto))
        main = ir.SymbolTable(module.operation)["main"]
        given = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [()] * len(main.arguments)
        attributes = [{one[i].name: one[i].attr for i in range(len(one))} for one in given]
        for donor in donors:
            attributes[donor]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(one) for one in attributes])
        return mlir.module_to_bytecode(module)


def _compile(code: bytes, topology: Topology, chips: int) -> Any:
    from jax._src.lib import xla_client
    from jax.experimental.topologies import get_topology_desc

    # torch-xla runs a v4 chip's two cores as one device.
    config = {"chip_config_name": "megacore"} if topology.generation == "v4" else {}
    devices: Any = tuple(get_topology_desc(str(topology), "tpu", **config).devices[:chips])
    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id for device in devices]]))
    build = options.executable_build_options
    build.num_replicas, build.num_partitions, build.use_spmd_partitioning = 1, chips, chips > 1
    if chips > 1:  # placeholders carry no sharding of their own
        build.allow_spmd_sharding_propagation_to_parameters = [True]
        build.allow_spmd_sharding_propagation_to_output = [True]
    return devices[0].client.compile(code, xla_client.DeviceList(devices), options)


def _shortage(message: str) -> dict[str, Any] | None:
    """The figures in the compiler's refusal of a program that does not fit, if that is what `message` is."""
    verdict = re.search(f"Used {_SIZE} of {_SIZE} hbm. Exceeded hbm capacity by {_SIZE}", message)
    if verdict is None:
        return None
    program = re.search(f"Program hbm requirement {_SIZE}", message)
    return {
        "bytes_per_chip": _bytes(verdict[1]),
        "excess_bytes": _bytes(verdict[3]),
        "temp_bytes": _bytes(program[1]) if program else 0,
    }


def _bytes(size: str) -> int:
    return round(float(size[:-1]) * 1024 ** _UNITS.index(size[-1]))
