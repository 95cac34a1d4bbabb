"""Keeps a new file from being readable by users who cannot read the files that it derives from or replaces."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path


def _get_denied_bits(references: Iterable[os.stat_result], group_id: int) -> int:
    """Returns the group and other mode bits that a file of the group `group_id` must not have."""
    denied_bits = 0
    for reference in references:
        read_bits = stat.S_IROTH | stat.S_IXOTH if stat.S_ISDIR(reference.st_mode) else stat.S_IROTH
        group_bits = 0 if (reference.st_mode >> 3) & read_bits == read_bits else stat.S_IRWXG
        other_bits = 0 if reference.st_mode & read_bits == read_bits else stat.S_IRWXO
        denied_bits |= group_bits | other_bits
        # With different groups, a user can be in either class of the reference.
        if (group_bits or other_bits) and reference.st_gid != group_id:
            return stat.S_IRWXG | stat.S_IRWXO
    return denied_bits


def restrict_mode(path: Path, references: Iterable[os.stat_result], mode: int | None = None) -> None:
    """Sets `mode`, by default the current one, without access for users who cannot read all of `references`."""
    status = path.stat()
    current_mode = stat.S_IMODE(status.st_mode)
    restricted_mode = (current_mode if mode is None else mode) & ~_get_denied_bits(references, status.st_gid)
    # Some file systems reject every chmod, so it is called only when the mode changes.
    if restricted_mode != current_mode:
        path.chmod(restricted_mode)
