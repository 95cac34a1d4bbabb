"""Infers the dtype in which loaders instantiate a model."""

from collections import Counter

import torch

from quantmill.backends.dtypes import FLOAT_TYPES, get_dtype_name
from quantmill.checkpoint.architectures.model_config import Config, get_declared_dtype
from quantmill.checkpoint.storage.stored_tensors import StoredTensors


def infer_model_dtype(config: Config | None, tensors: StoredTensors) -> torch.dtype:
    """Returns the config's dtype, or else the float dtype with the most elements."""
    declared_name = get_declared_dtype(config)
    element_counts = Counter({torch.float32: 0})
    for tensor in tensors.values():
        if tensor.dtype in FLOAT_TYPES:
            element_counts[tensor.dtype] += tensor.nbytes // tensor.dtype.itemsize
    most_common_dtype = element_counts.most_common(1)[0][0]
    return next((dtype for dtype in FLOAT_TYPES if get_dtype_name(dtype) == declared_name), most_common_dtype)
