"""Makes a staged output no more readable than its source, or than the output that it replaces."""

import os
from collections.abc import Iterable
from pathlib import Path

from quantmill.checkpoint.sources.source import Source
from quantmill.checkpoint.storage.model_directory import CONFIG_FILE
from quantmill.ops.files.path_checks import path_exists
from quantmill.ops.files.permissions import restrict_mode


def restrict_output_modes(final_paths: dict[Path, Path], output: Path, source: Source | None) -> None:
    """`final_paths` maps each staged file and directory to its path after publishing.

    The modes of the source's and the previous output's directory and weights limit every entry. An entry is limited
    by the entry that it copies or replaces too.
    """
    source_weights = list(source.file_stats) if source else []
    # A weight file can be protected only by the mode of its parent directory, or that of its symlink target's parent.
    source_directories = {path.parent for file in source_weights for path in (file, Path(os.path.realpath(file)))}
    common_references = _get_statuses(
        [
            output,
            *output.glob("*.safetensors"),
            *source_weights,
            *source_directories,
            *(source.root_paths if source else ()),
        ]
    )
    copied_files = (
        {name: source.get_file_path(name) for name in (CONFIG_FILE, *source.auxiliary_files)} if source else {}
    )
    originals = {
        output / relative_path: original
        for name, file in copied_files.items()
        for relative_path, original in zip((Path(name), *Path(name).parents), (file, *file.parents), strict=False)
    }
    for staged_path, final_path in final_paths.items():
        counterparts = [final_path]
        if final_path in originals:
            counterparts.append(originals[final_path])
        restrict_mode(staged_path, [*common_references, *_get_statuses(counterparts)])


def _get_statuses(paths: Iterable[Path]) -> list[os.stat_result]:
    """Returns one status for each distinct mode and group, so that many shards cost no more than one."""
    statuses = (path.stat() for path in paths if path_exists(path))
    return list({(status.st_mode, status.st_gid): status for status in statuses}.values())
