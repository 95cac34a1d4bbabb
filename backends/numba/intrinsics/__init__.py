"""The arithmetic of the kernels, as vector code that is emitted inline at compile time."""
