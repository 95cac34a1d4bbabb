"""Opens a directory, a Hub id or a file, in any supported quantized or unquantized format, as named tensors."""
