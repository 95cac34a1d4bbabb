"""Builds transformers models around tensors that quantmill has read."""
