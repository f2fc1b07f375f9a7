import subprocess
import sys


def test_importing_loads_neither_torch_xla_nor_the_compiler_stack_nor_the_tables():
    heavy = "{'torch_xla', 'torch._dynamo', 'sympy', 'torch_tpu_embed'}"
    code = f"import sys, xla_utils; print(*{heavy} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
