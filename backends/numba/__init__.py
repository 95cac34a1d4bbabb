"""Multithreaded CPU kernels with explicit SIMD vectors."""
