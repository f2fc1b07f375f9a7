"""How host code is compiled with Numba and spread over threads.

Importing Numba takes most of a second. So `jit`, and each module of kernels, is imported by the first call that
needs it, and `threads` does without.
"""

from torch_tpu_embed._compiled import process  # noqa: F401  (It must be imported with the package, before any fork.)
