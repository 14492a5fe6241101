"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

DELAY_SECONDS = 1.5

Advance = Callable[[int], object]


def progress(description: str, total: int | None, verbose: bool | None) -> AbstractContextManager[Advance]:
    """Gives a function that adds to the work done. Unless ``verbose`` decides, slow work on a terminal gets a bar."""
    is_shown = sys.stderr is not None and sys.stderr.isatty() if verbose is None else verbose
    return _bar(description, total, verbose) if is_shown else nullcontext(lambda done: None)


@contextmanager
def _bar(description: str, total: int | None, verbose: bool | None) -> Iterator[Advance]:
    from tqdm import tqdm

    with tqdm(desc=description, total=total, delay=0 if verbose else DELAY_SECONDS, leave=bool(verbose)) as bar:
        yield bar.update
