"""Asynchronous quantization jobs: persistence, worker processes and HTTP routes."""
