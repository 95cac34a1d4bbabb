"""Runs vLLM's model loader without a GPU. This package runs in vLLM's environment, so it must not import quantmill.

vLLM's own code reads the config, selects schemes and kernels, builds the model and loads the weights. Only the GPU and
the other ranks are simulated. No kernel runs: neither the repacking after the load, nor a forward pass.
"""
