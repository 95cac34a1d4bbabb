"""Escapes control characters in names and service responses before they are written to a terminal or XML file."""


def escape_string(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def escape_lines(text: str) -> str:
    return "\n".join(map(escape_string, text.split("\n")))
