"""The NumPy reference implementation, which every other backend must match bit for bit."""
