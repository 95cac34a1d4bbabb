"""Runs the code of an output's model card."""

import re
from contextlib import chdir


def run_card_code(directory):
    """Returns the model that the card's first Python block loads."""
    code = re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1]
    variables = {}
    with chdir(directory):
        exec(code, variables)
    return variables["model"]
