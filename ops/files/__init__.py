"""The native file format, safetensors headers, and file system helpers."""
