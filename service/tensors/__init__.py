"""The synchronous routes: batch quantization, parity and capabilities."""
