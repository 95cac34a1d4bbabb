"""Mixtures of experts, whose projections are stored separately, or fused as one 3-D tensor for a whole layer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from quantmill.checkpoint.architectures.expert_readers import ExpertMatrix, ExpertStack
from quantmill.checkpoint.architectures.families import ExpertNaming, get_expert_naming
from quantmill.checkpoint.architectures.layers import get_experts_module
from quantmill.checkpoint.architectures.model_config import Config
from quantmill.checkpoint.storage.tensor_reader import TensorReader
from quantmill.formats.errors import CheckpointError
from quantmill.formats.geometry import ceil_div

# The name suffixes of the fused gate and up projections, and of the down projection. The second pair is Granite's.
_FUSED_SUFFIXES = {
    ".experts.gate_up_proj": ".experts.down_proj",
    ".input_linear.weight": ".output_linear.weight",
}


@dataclass(frozen=True)
class FusedExperts:
    name: str
    tensor: TensorReader
    input_axis_first: bool

    @property
    def is_down(self) -> bool:
        return self.name.endswith(tuple(_FUSED_SUFFIXES.values()))

    def split_matrices(self, naming: ExpertNaming) -> Iterator[tuple[str, ExpertMatrix]]:
        expert_count, *matrix_shape = self.tensor.shape
        fused_features, in_features = reversed(matrix_shape) if self.input_axis_first else matrix_shape
        projections = [naming.down] if self.is_down else [naming.gate, naming.up]
        module = naming.apply_renames(get_fused_experts_module(self.name) or self.name)
        shape = (fused_features // len(projections), in_features)
        for expert_index in range(expert_count):
            for index, projection in enumerate(projections):
                matrix = ExpertMatrix(self.tensor, expert_index, index * shape[0], shape, self.input_axis_first)
                yield f"{module}.{expert_index}.{projection}.weight", matrix


def get_fused_experts_module(name: str) -> str | None:
    """If `name` is the name of fused experts, returns the module that holds them in a loaded model."""
    is_fused = name.endswith((*_FUSED_SUFFIXES, *_FUSED_SUFFIXES.values()))
    return f"{name.rsplit('.', 2)[0]}.experts" if is_fused else None


def find_fused_experts(tensors: Mapping[str, TensorReader]) -> dict[str, FusedExperts]:
    """Infers the axis order from the shapes: `gate_up_proj` has twice as many outputs as `down_proj` has inputs."""
    fused_experts = {}
    pairs = (
        (name, name.removesuffix(gate_up_suffix) + down_suffix)
        for gate_up_suffix, down_suffix in _FUSED_SUFFIXES.items()
        for name in tensors
        if name.endswith(gate_up_suffix)
    )
    for gate_up, down in pairs:
        if down not in tensors or len(tensors[down].shape) != 3 or 0 in tensors[down].shape:
            continue
        count, rows, columns = tensors[down].shape
        layouts: dict[tuple[int, ...], bool] = {(count, 2 * columns, rows): False, (count, columns, 2 * rows): True}
        if (input_axis_first := layouts.get(tensors[gate_up].shape)) is not None:
            for name in (gate_up, down):
                fused_experts[name] = FusedExperts(name, tensors[name], input_axis_first)
    return fused_experts


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class SeparateExperts:
    """The experts of one layer, with one tensor for each projection."""

    module: str
    names: list[str]

    def pop_matrices[Matrix: _Shaped](
        self, tensors: dict[str, Matrix], naming: ExpertNaming
    ) -> Iterator[tuple[str, list[list[Matrix]]]]:
        """Removes the projections from `tensors`, and yields each fused name with its projections by expert."""
        expert_indices = range(ceil_div(len(self.names), 3))
        for fused_name, projections in (("gate_up_proj", (naming.gate, naming.up)), ("down_proj", (naming.down,))):
            names = [[f"{self.module}.{index}.{leaf}.weight" for leaf in projections] for index in expert_indices]
            shapes = {tuple(tensors[name].shape) if name in tensors else () for row in names for name in row}
            if len(shapes) != 1 or len(shapes.pop()) != 2:
                raise CheckpointError(
                    f"the experts of {self.module!r} are incomplete or differ in shape; download the model again"
                )
            yield f"{self.module}.{fused_name}", [[tensors.pop(name) for name in row] for row in names]


def find_separate_experts(names: Iterable[str]) -> list[SeparateExperts]:
    names_by_module = defaultdict(list)
    for name in names:
        if module := get_experts_module(name):
            names_by_module[module].append(name)
    return [SeparateExperts(module, expert_names) for module, expert_names in names_by_module.items()]


def fuse_separate_experts(config: Config | None, tensors: Mapping[str, TensorReader]) -> dict[str, TensorReader]:
    """Fuses the experts if transformers loads this family's unquantized experts only in fused form."""
    naming, readers = get_expert_naming(config), dict(tensors)
    if naming and naming.requires_fused_unquantized:
        for layer in find_separate_experts(readers):
            for name, matrices in layer.pop_matrices(readers, naming):
                readers[naming.apply_renames(name)] = ExpertStack(matrices, naming.input_axis_first)
    return readers
