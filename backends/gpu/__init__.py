"""Launch planning and CPU emulation, shared by the Triton and CuPy backends."""
