"""Quantizes a tiny random model of every architecture in transformers, and checks what loads from the output."""
