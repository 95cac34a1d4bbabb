"""Runs a transformers model whose quantizable weights are read only while they are needed."""
