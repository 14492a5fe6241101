"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY_SECONDS = 1.5


@contextmanager
def progress(description: str, total: int | None, verbose: bool | None) -> Iterator[Callable[[int], object]]:
    """Yields a function that adds to the work done. Unless ``verbose`` decides, slow work on a terminal gets a bar."""
    if not (sys.stderr is not None and sys.stderr.isatty() if verbose is None else verbose):
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(desc=description, total=total, delay=0 if verbose else DELAY_SECONDS, leave=bool(verbose)) as bar:
        yield bar.update
