"""The vector code generator: LLVM values, memory access, control flow, compilation and the disk cache."""
