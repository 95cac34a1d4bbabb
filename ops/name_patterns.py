"""Matches tensor names against user-supplied glob patterns."""

from fnmatch import fnmatchcase


def matches_pattern(name: str, pattern: str) -> bool:
    """Returns whether the glob `pattern` matches the tensor's full `name` or one of its parent modules."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
