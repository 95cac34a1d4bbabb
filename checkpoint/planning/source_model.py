"""Checks a source against its real model, and lists its tensors as that model loads them."""

from collections.abc import Collection, Iterator, Mapping

from quantmill.checkpoint.architectures.introspection import find_model_structure
from quantmill.checkpoint.architectures.layers import KeepReason, NameClassifier
from quantmill.checkpoint.architectures.row_selection import assemble_parameters
from quantmill.checkpoint.architectures.structure import ModelStructure
from quantmill.checkpoint.plan import ModelInfo
from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.formats.errors import CheckpointError

_MAX_LISTED_NAMES = 8


def inspect_source_model(source: Source, keeps_stored_layout: bool) -> ModelInfo:
    """Raises if the source does not match its config.

    transformers cannot split or concatenate the weights of a quantized model. Unless `keeps_stored_layout` is set,
    such weights are therefore replaced with the parameters that they form.
    """
    config, notes = source.config, []
    tensors: Mapping[str, TensorReader] = source.tensors
    if config is None:
        return ModelInfo(None, tensors)
    structure = find_model_structure(config, {name: tensor.shape for name, tensor in tensors.items()})
    if problems := list(_iter_mismatches(source, structure)):
        raise CheckpointError(f"{source.label} does not match its config.json:\n" + "\n".join(problems))
    if structure is None:
        notes.append(
            "the layers are chosen by their names, and the tensors are not checked against the config, "
            "because transformers is not installed or cannot build this model"
        )
    if structure and structure.optional_names:
        notes.append(f"the source lacks {format_names(structure.optional_names)}, and so does the output")
    if structure and structure.row_sources and not keeps_stored_layout:
        assembled = assemble_parameters(tensors, structure.row_sources)
        assembled_structure = find_model_structure(config, {name: tensor.shape for name, tensor in assembled.items()})
        if assembled_structure and assembled_structure.matches_source and not assembled_structure.row_sources:
            notes.append(
                f"transformers rearranges {format_names(tensors.keys() - assembled.keys())} as it loads them, "
                "so they are stored as the resulting parameters"
            )
            tensors, structure = assembled, assembled_structure
    # The directory of a single module has only the second file.
    is_sentence_transformer = bool({"modules.json", "sentence_bert_config.json"} & set(source.auxiliary_files))
    return ModelInfo(config, tensors, structure, is_sentence_transformer, notes)


def format_names(names: Collection[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(sorted(names)[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _iter_mismatches(source: Source, structure: ModelStructure | None) -> Iterator[str]:
    suspect_names = (
        structure.shape_mismatches if structure else (name for name in source.tensors if name.endswith(".weight"))
    )
    # Only ZeRO-3 writes a weight of one empty axis.
    empty_names = {name for name in suspect_names if source.tensors[name].shape == (0,)}
    if empty_names:
        yield f"empty tensors, as ZeRO-3 saves them; gather the weights and save again: {format_names(empty_names)}"
    if structure is None:
        return
    model = structure.class_name
    if structure.missing_names:
        yield f"missing weights, which {model} would initialize randomly: {format_names(structure.missing_names)}"
    mismatches = [
        f"{name} ({detail})" for name, detail in structure.shape_mismatches.items() if name not in empty_names
    ]
    if mismatches:
        yield f"tensors whose shapes {model} does not take: {format_names(mismatches)}"
    classify = NameClassifier(source.config).classify_tensor
    surplus_names = [
        name
        for name in structure.surplus_names
        if classify(name, source.tensors[name]).keep_reason is not KeepReason.PREDICTION_HEAD
    ]
    if surplus_names:
        yield f"surplus weights, which {model} would drop; remove them or fix the config: {format_names(surplus_names)}"
