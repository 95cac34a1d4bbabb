"""GPU kernels in CUDA, compiled by NVRTC and launched through CuPy."""
