"""The standard file names of a model directory, and its shard index."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from quantmill.checkpoint.storage.json_files import read_json
from quantmill.formats.errors import FileError

CONFIG_FILE = "config.json"
CARD_FILE = "README.md"
MANIFEST_FILE = "quantmill.json"
REPORT_PAGE_FILE = "quantmill.html"
SENTENCE_MODULES_FILE = "modules.json"
WEIGHTS_FILE = "model.safetensors"
PICKLED_WEIGHTS_FILE = "pytorch_model.bin"
# Other loaders do not look for this name. Under the standard one, they would load 8-bit codes as weights.
NATIVE_WEIGHTS_FILE = "model.quantmill.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def get_index_name(weights_name: str) -> str:
    return f"{weights_name}.index.json"


def get_sidecar_path(file: Path, report_name: str) -> Path:
    """Returns the path of a single-file output's report, which is named `report_name` in a model directory."""
    return file.with_name(f"{file.name}.{report_name}")


def build_shard_names(weights_name: str, shard_count: int) -> list[str]:
    stem = weights_name.removesuffix(".safetensors")
    numbered_names = [f"{stem}-{index:05}-of-{shard_count:05}.safetensors" for index in range(1, shard_count + 1)]
    return numbered_names if shard_count > 1 else [weights_name]


def find_weights_entry(file_names: Iterable[str]) -> str | None:
    """Returns the weights file or index to read, in transformers' order of precedence."""
    present_names, weights_names = set(file_names), (WEIGHTS_FILE, NATIVE_WEIGHTS_FILE, PICKLED_WEIGHTS_FILE)
    names = (name for weights_name in weights_names for name in (weights_name, get_index_name(weights_name)))
    return next((name for name in names if name in present_names), None)


def find_adapter_weights(file_names: Collection[str]) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS_FILES if name in file_names), None)


def is_adapter_directory(file_names: Collection[str]) -> bool:
    """Returns whether the directory has an adapter's config, and no model's weights."""
    return ADAPTER_CONFIG_FILE in file_names and find_weights_entry(file_names) is None


def check_single_weight_set(entry: str, file_names: Collection[str], label: str, directory: Path | None = None) -> None:
    """Raises if an index and its shards are beside the file `entry`. `save_pretrained` leaves the older set behind.

    Without `directory` the index is not read, and only the standard shard names are recognized.
    """
    if (index_name := get_index_name(entry)) not in file_names:
        return
    stem, _, extension = entry.rpartition(".")
    shards = [name for name in file_names if fnmatchcase(name, f"{stem}-*-of-*.{extension}")]
    if directory:
        shards = list_shards(directory, index_name)
    if entry not in shards and (shard := min(set(shards) & set(file_names), default=None)):
        raise FileError(
            f"{label} has two sets of weights: {entry}, and {index_name} with shards such as {shard}. "
            f"Loaders read {entry}, even if it is the older one; remove the set that is out of date"
        )


def check_not_pickled(entry: str, label: str) -> None:
    if entry.removesuffix(get_index_name("")).endswith(".bin"):
        raise FileError(f"{label} has only {entry}, and pickles are not read here; save the model as safetensors")


def read_index(path: Path) -> dict[str, str]:
    """Returns the shard file name of each tensor."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise FileError(f"{path} has no weight_map from tensor names to file names")
    for shard in set(weight_map.values()):
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts or "\0" in shard:
            raise FileError(f"{path} has the shard {shard!r} in its weight_map, which is outside its directory")
    return weight_map


def list_shards(directory: Path, entry: str) -> list[str]:
    """Returns the shards that `entry` lists if it is an index, and otherwise `entry` itself."""
    return sorted(set(read_index(directory / entry).values())) if entry.endswith(".json") else [entry]


def list_files(directory: Path) -> list[str]:
    """Returns the names of the entries of `directory` that are not directories."""
    return sorted(entry.name for entry in directory.iterdir() if not entry.is_dir())
