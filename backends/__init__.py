"""The canonical problem, the kernel interfaces, and the backend-independent code that runs kernels."""
