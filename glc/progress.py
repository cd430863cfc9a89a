"""Progress bars."""

import multiprocessing
from typing import Any, NoReturn

from tqdm import tqdm


def create_progress_bar(**options: Any) -> "tqdm[NoReturn]":
    """Return `tqdm(**options)`, leaving the start method of `multiprocessing` as it was.

    The first bar creates a process lock, after which the user's `set_start_method` would raise.
    """
    start_method = multiprocessing.get_start_method(allow_none=True)
    progress_bar = tqdm(**options)
    multiprocessing.set_start_method(start_method, force=True)
    return progress_bar
