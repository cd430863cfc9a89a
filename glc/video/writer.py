"""Writing H.264 video in MP4, in a format that browsers play."""

from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter


class Mp4Writer:
    """Encodes RGB frames to an MP4 file. Use it in a `with` block, whose exit completes the file.

    Args:
        path: The output file.
        size: The frames' width and height. H.264 requires even sizes, so an odd one is padded by
            repeating the last column or row.
        fps: The nominal frame rate.
        time_base: Seconds per unit of the `pts` passed to `write`. The default is `1 / fps`.
        **x264_options: Options for libx264. The defaults are `preset="veryfast"` and `crf="20"`.
    """

    def __init__(
        self,
        path: str | Path,
        size: tuple[int, int],
        fps: float,
        time_base: Fraction | None = None,
        **x264_options: str,
    ) -> None:
        frame_rate = Fraction(fps).limit_denominator(1001)
        self.time_base = time_base or 1 / frame_rate
        self.container = av.open(Path(path).absolute(), "w", "mp4", {"movflags": "faststart"})
        width, height = size
        self.stream = self.container.add_stream(
            "libx264",
            frame_rate,
            {"preset": "veryfast", "crf": "20", **x264_options},
            width=width + width % 2,
            height=height + height % 2,
            pix_fmt="yuv420p",
            time_base=self.time_base,
            colorspace=6,  # BT.601. Without the tag, players assume BT.709 for HD video.
        )
        self.reformatter = VideoReformatter()
        self.frame_count = 0

    def write(self, image: np.ndarray, pts: int | None = None) -> None:
        """Append one frame.

        Args:
            image: uint8 RGB (H, W, 3).
            pts: Its timestamp in units of `time_base`. The default is the frame's index.
        """
        height, width = image.shape[:2]
        if height % 2 or width % 2:
            image = np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        frame = av.VideoFrame.from_ndarray(image, "rgb24")
        frame = self.reformatter.reformat(frame, format="yuv420p", threads=1)
        frame.pts = self.frame_count if pts is None else pts
        frame.time_base = self.time_base
        self.container.mux(self.stream.encode(frame))
        self.frame_count += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        with self.container:
            if exception_type is None:
                self.container.mux(self.stream.encode(None))  # flushes the encoder
