"""Benchmark videos and datasets, generated once and kept in the cache directory."""

import itertools
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import av
import cv2
import numpy as np

import glc
from glc.cache import get_cache_directory
from glc.config import Config
from glc.datasets.pack_writer import write_pack
from glc.fileio import atomic_write, write_text
from glc.video import stream_frames


@dataclass(frozen=True)
class VideoFormat:
    size: tuple[int, int]
    fps: int
    codec: str
    seconds: int = 5
    repeats: int = 1  # of its packets, to make a long video quickly


FORMATS = {
    "640 x 480 H.264": VideoFormat((640, 480), 24, "libx264"),
    "1088 x 1080 H.264": VideoFormat((1088, 1080), 30, "libx264"),
    "1088 x 1080 VP9, half an hour long": VideoFormat((1088, 1080), 30, "libvpx-vp9", 15, 120),
}
FULL_HD = VideoFormat((1920, 1080), 24, "libx264", 6, 2)
# x264 runs at its defaults, as the datasets' tools do. VP9's would take an hour.
_VP9_OPTIONS = {"crf": "34", "b": "0", "deadline": "good", "cpu-used": "5", "row-mt": "1"}


def _generate_frames(source: Path | None, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Yield `source` in a loop or, without one, a camera pan over a multi-scale texture."""
    while source:
        yield from (
            cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in stream_frames(source)
        )
    rng = np.random.default_rng(0)
    octaves = [
        rng.normal(0, 50 / n**0.45, (n, n, 1)) + rng.normal(0, 25 / n, (n, n, 3))
        for n in (4, 16, 64, 256, 1024)
    ]
    texture = sum(
        cv2.resize(octave, (2048, 2048), interpolation=cv2.INTER_CUBIC) for octave in octaves
    )
    texture = np.clip(texture + 120, 0, 255).astype(np.uint8)
    for step in itertools.count():
        motion = cv2.getRotationMatrix2D((1024, 1024), 4 * np.sin(step / 17), size[0] / 1400)
        motion[:, 2] += np.divide(size, 2) - 1024 + size[0] / 9 * np.sin([step / 23, step / 31])
        yield cv2.warpAffine(texture, motion, size)


def _get_directory(video_format: VideoFormat, source: Path | None) -> Path:
    parts = source.stem if source else "synthetic", *video_format.size, *astuple(video_format)[1:]
    return get_cache_directory() / "benchmark" / "-".join(map(str, parts))


def prepare_video(video_format: VideoFormat, source: Path | None) -> Path:
    if (path := _get_directory(video_format, source) / "video.mp4").exists():
        return path
    with atomic_write(path) as partial, av.open(str(partial), "w") as container:
        stream = container.add_stream(
            video_format.codec,
            video_format.fps,
            _VP9_OPTIONS if "vp9" in video_format.codec else {},
        )
        stream.codec_context.width, stream.codec_context.height = video_format.size
        count, packets = video_format.seconds * video_format.fps, []
        for frame in itertools.islice(_generate_frames(source, video_format.size), count):
            packets += stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24"))
        packets += stream.encode(None)
        for repeat, packet in itertools.product(range(video_format.repeats), packets):
            copy = av.Packet(bytes(packet))
            copy.pts, copy.dts = packet.pts + repeat * count, packet.dts + repeat * count
            copy.stream, copy.time_base, copy.is_keyframe = (
                stream,
                packet.time_base,
                packet.is_keyframe,
            )
            container.mux(copy)
    return path


def prepare_dataset(
    video_format: VideoFormat, source: Path | None, clip_count: int, packed: bool = False
) -> Config:
    """Return the paper's config for an Ego4D-style dataset of the video's last seconds."""
    root, end = (
        _get_directory(video_format, source) / f"{clip_count}-clips",
        video_format.seconds * video_format.repeats,
    )
    if not (root / "split.yaml").exists():
        spans = {
            f"video{n}": [
                [end - 5 - n * 5 % video_format.seconds, end - n * 5 % video_format.seconds]
            ]
            for n in range(clip_count)
        }
        rows = "".join(
            f"{t:.2f},{0.5 + 0.2 * np.sin(t):.3f},0.5\n"
            for t in np.arange(end - video_format.seconds, end, 0.02)
        )
        (root / "full_scale").mkdir(parents=True, exist_ok=True)
        for uid in spans:
            write_text(
                root / "gaze" / f"{uid}.csv", "canonical_timestamp_s,norm_pos_x,norm_pos_y\n" + rows
            )
            (root / "full_scale" / f"{uid}.mp4").unlink(missing_ok=True)
            (root / "full_scale" / f"{uid}.mp4").symlink_to(prepare_video(video_format, source))
        write_text(root / "split.yaml", f"train: {spans}\n")
    argv = [
        "DATA.PATH_PREFIX",
        root,
        "DATA.SPLIT_FILE",
        root / "split.yaml",
        "DATA.TARGET_FPS",
        video_format.fps,
    ]
    cfg = glc.load_config("ego4d/glc.yaml", argv + ["DATA.PACK_DIR", root / "pack"] * packed)
    if packed:
        write_pack(cfg)
    return cfg
