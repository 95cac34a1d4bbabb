"""The parity check, which compares every backend with the reference."""
