"""The store and the kernels for devices that run each op at once: the CPU and CUDA."""
