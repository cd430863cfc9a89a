"""Recording the overlay of a live stream, in a thread so that the estimates do not wait for it."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from glc.errors import GlcError
from glc.fileio import check_writable
from glc.inference.results import Estimate
from glc.video import Mp4Writer
from glc.video.timeline import DEFAULT_FPS

log = logging.getLogger(__name__)
MAX_PENDING_FRAMES = 16  # further frames are omitted from the recording
TIME_BASE = Fraction(1, 90_000)


class _OverlayEncoder(ExitStack):
    """Draws and encodes frames. The first frame determines the size of the video."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.writer: Mp4Writer | None = None
        self.pts = -1

    def write_frame(self, image: np.ndarray, estimate: Estimate) -> None:
        if self.writer is None:
            size = (image.shape[1], image.shape[0])
            writer = Mp4Writer(self.path, size, DEFAULT_FPS, TIME_BASE, preset="ultrafast")
            self.writer = self.enter_context(writer)
        self.pts = max(round(estimate.time / TIME_BASE), self.pts + 1)
        self.writer.write(estimate.draw(image), self.pts)


def _create_empty_file(path: Path) -> None:
    if path.suffix.lower() != ".mp4":
        raise GlcError(f"--save: the name of {path} must end in .mp4.")
    check_writable(path.parent, "--save")
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise GlcError(f"--save: {path} exists. Delete it, or choose another name.") from None


@contextmanager
def open_overlay_recorder(path: Path) -> Iterator[Callable[[np.ndarray, Estimate], None]]:
    """Yield a function that queues an RGB frame (H, W, 3) and its estimate, and never blocks.

    `path` must not exist. It is finalized however the block exits, or deleted if it has no frames.
    """
    _create_empty_file(path)
    encoder = _OverlayEncoder(path)
    executor = ThreadPoolExecutor(1)
    pending: deque[Future[None]] = deque()
    omitted_count = 0

    def queue_frame(image: np.ndarray, estimate: Estimate) -> None:
        nonlocal omitted_count
        while pending and pending[0].done():
            pending.popleft().result()
        if len(pending) < MAX_PENDING_FRAMES:
            pending.append(executor.submit(encoder.write_frame, image, estimate))
        else:
            omitted_count += 1

    try:
        yield queue_frame
    finally:
        # In the encoder's thread, so that a second Ctrl-C cannot interrupt it.
        pending.append(executor.submit(encoder.close))
        executor.shutdown()
        if encoder.writer is None:
            path.unlink()
        for future in pending:
            future.result()
        if omitted_count:
            log.warning("%s omits %d estimates, because encoding was slower.", path, omitted_count)
