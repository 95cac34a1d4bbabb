"""Shows progress on stderr: a bar on a terminal, otherwise one line every 10%."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _create_progress_logger(label)
        return
    bar = Progress(console=console, redirect_stdout=False)
    task = bar.add_task(label)

    def update_progress(done: int, total: int) -> None:
        # Started on the first update, so that it does not overwrite a download's progress bar or an early error.
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield update_progress
    finally:
        if bar.live.is_started:
            bar.stop()


def _create_progress_logger(label: str) -> Callable[[int, int], None]:
    printed_tenths = 0

    def update_progress(done: int, total: int) -> None:
        nonlocal printed_tenths
        if total and (tenths := 10 * done // total) > printed_tenths:
            printed_tenths = tenths
            print(f"{label} [{'#' * tenths:<10}] {10 * tenths}%", file=sys.stderr)

    return update_progress
