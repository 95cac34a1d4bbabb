"""Host code that runs the compiled kernels on tensors: launchers, threads and staging copies."""
