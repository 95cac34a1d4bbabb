"""Backend-independent matmul kernels, which dequantize the weight for torch's matmul."""
