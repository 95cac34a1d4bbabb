"""Finds output heads that are stored as a copy of the embedding to which they are tied, or instead of it."""

import re
from collections.abc import Mapping

import torch

from quantmill.backends.dtypes import view_as_integers
from quantmill.checkpoint.architectures.families import get_model_family
from quantmill.checkpoint.architectures.introspection import find_model_structure
from quantmill.checkpoint.architectures.layers import TIED_HEADS
from quantmill.checkpoint.architectures.model_config import Config, iter_nested_configs
from quantmill.checkpoint.architectures.structure import ModelStructure
from quantmill.checkpoint.storage.chunking import Region, iter_chunks
from quantmill.checkpoint.storage.stored_tensors import StoredTensor
from quantmill.checkpoint.storage.tensor_io import TensorFiles
from quantmill.checkpoint.storage.tensor_reader import TensorReader

_TIE_KEY = "tie_word_embeddings"
_EMBEDDING = re.compile(r"(?:^|\.)(?:shared|embed_tokens|embed_in|wte|word_embeddings)\.weight$")
_HEAD = re.compile(rf"(?:^|\.)(?:{TIED_HEADS})\.weight$")


def find_tied_copies(
    config: Config | None, structure: ModelStructure | None, tensors: Mapping[str, TensorReader]
) -> dict[str, str]:
    """Maps each such head to its embedding. A head with different values is not tied, regardless of `config`."""
    unquantized = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, StoredTensor)}
    heads = filter(_HEAD.search, unquantized)
    if structure:
        pairs = [(head, structure.tied_names[head]) for head in heads if structure.tied_names.get(head) in unquantized]
    else:
        embeddings = sorted(filter(_EMBEDDING.search, unquantized), key=lambda name: (len(name), name))
        pairs = [(head, embedding) for head in heads for embedding in embeddings[:1] if _is_tied(config)]
    return {head: embedding for head, embedding in pairs if _has_same_values(unquantized[head], unquantized[embedding])}


def find_heads_without_embedding(config: Config, tensors: Mapping[str, TensorReader]) -> dict[str, str]:
    """Maps a stored head to the name of its tied embedding, if that is not stored."""
    heads = list(filter(_HEAD.search, tensors))
    # Checking the names first avoids importing transformers.
    if not heads or any(map(_EMBEDDING.search, tensors)):
        return {}
    structure = find_model_structure(config, {name: tensor.shape for name, tensor in tensors.items()})
    tied_names = structure.tied_names if structure else {}
    return {head: tied_names[head] for head in heads if tied_names.get(head, head) not in tensors}


def _is_tied(config: Config | None) -> bool:
    declared_values = [nested[_TIE_KEY] for nested in iter_nested_configs(config) if _TIE_KEY in nested]
    if _TIE_KEY in (config or {}):
        return all(value is True for value in declared_values)
    return not declared_values and get_model_family(config).is_tied_by_default


def _has_same_values(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    with TensorFiles() as files:

        def read_bits(stored: StoredTensor, chunk: Region) -> torch.Tensor:
            return view_as_integers(files.read_region(stored, chunk, torch.empty(chunk.size, dtype=stored.dtype)))

        chunks = iter_chunks(first.shape)
        return first == second or all(read_bits(first, chunk).equal(read_bits(second, chunk)) for chunk in chunks)
