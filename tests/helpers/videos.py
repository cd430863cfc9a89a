"""Synthetic videos: frames that encode their own index, and recordings with head motion."""

from fractions import Fraction

import av
import cv2
import numpy as np

from glc.video import Mp4Writer

INDEX_BITS = 12


def draw_indexed_frame(index, size=(192, 64)):
    """Return an RGB frame whose vertical stripes are the bits of `index`."""
    bits = (index >> np.arange(INDEX_BITS)) & 1
    columns = np.repeat(40 + 180 * bits, size[0] // INDEX_BITS).astype(np.uint8)
    return np.broadcast_to(columns[None, :, None], (size[1], size[0], 3)).copy()


def read_frame_index(frame):
    """Invert `draw_indexed_frame`, also after resizing or lossy compression."""
    height, width = frame.shape[:2]
    stripe_centers = ((np.arange(INDEX_BITS) + 0.5) * width / INDEX_BITS).astype(int)
    bits = frame[height // 2, stripe_centers, 0] > 128
    return int((bits << np.arange(INDEX_BITS)).sum())


def write_indexed_video(path, times, codec="libx264", options=None, audio_first=False, rotation=0):
    """Write one indexed frame per entry of `times`, which are in milliseconds. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    muxer_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=muxer_options) as container:
        audio = container.add_stream("aac", 8000) if audio_first else None
        stream = container.add_stream(
            codec, 25, options or {"g": "25", "bf": "3", "b_strategy": "0", "sc_threshold": "0"}
        )
        encoder = stream.codec_context
        encoder.width = 192
        encoder.height = 64
        encoder.time_base = Fraction(1, 25 if path.suffix == ".avi" else 1000)  # AVI counts frames
        if rotation:
            stream.set_display_rotation(rotation)
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
            silence.sample_rate = 8000
            container.mux(audio.encode(silence) + audio.encode(None))
        for index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(draw_indexed_frame(index), "rgb24")
            frame.pts = int(time)
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_panning_video(
    directory,
    seed=0,
    seconds=8,
    gaze_offset_seconds=0.0,
    motion_scale=1.0,
    rate=50,
    draw=None,
    size=(160, 120),
    **x264_options,
):
    """Write a 25 fps recording in which the camera pans over a texture and the eye fixates it.

    Args:
        directory: A new directory for `video.mp4` and `gaze.csv`.
        seed: The seed of the texture, the head motion and the fixation targets.
        seconds: The duration.
        late: The offset of the gaze timestamps, in seconds.
        turn: The scale of the head motion.
        rate: The gaze sampling rate in Hz.
        draw: Called as `draw(frame, gaze_pixel)` to draw a gaze marker.
        size: The frames' width and height.
        **x264_options: Encoder options.

    Returns:
        The rows (N, 3) of `gaze.csv`: time, x and y.
    """
    rng = np.random.default_rng(seed)
    texture = cv2.resize(rng.uniform(40, 215, (40, 40, 3)), (4 * size[0],) * 2).astype(np.uint8)
    frequencies = rng.uniform(1, 7, (2, 4, 1))
    phases = rng.uniform(0, 7, (2, 4, 1))
    targets = rng.uniform(0.3, 0.7, (2 * seconds + 1, 2))

    def get_camera_offsets(times):
        return motion_scale * (0.08 / frequencies * np.sin(frequencies * times + phases)).sum(1).T

    def get_gaze(times):
        return targets[(2 * times).astype(int)] - get_camera_offsets(times)

    directory.mkdir(parents=True)
    frame_times = np.arange(25 * seconds) / 25
    centers = 2 * size[0] + get_camera_offsets(frame_times) * size
    options = {"g": "25", "threads": "1", **x264_options}
    with Mp4Writer(directory / "video.mp4", size, 25, **options) as writer:
        for center, point in zip(centers, get_gaze(frame_times) * size, strict=True):
            frame = cv2.getRectSubPix(texture, size, center.tolist())
            if draw:
                draw(frame, point.astype(int).tolist())
            writer.write(frame)
    sample_times = np.arange(rate * seconds) / rate
    noise = rng.normal(0, 3e-4, (len(sample_times), 2))
    rows = np.column_stack([sample_times + gaze_offset_seconds, get_gaze(sample_times) + noise])
    write_gaze(directory, rows)
    return rows


def write_gaze(directory, rows):
    np.savetxt(directory / "gaze.csv", rows, "%.5f", ",", header="time_s,x,y", comments="")


def record_pyav_calls(monkeypatch):
    """Record PyAV's opened paths, seek timestamps, and the (path, dts) of each demuxed packet."""
    records = {"opened": [], "seeks": [], "packets": []}
    original_open = av.open

    class RecordingContainer:
        def __init__(self, path, *args, **kwargs):
            self.container = original_open(path, *args, **kwargs)
            self.path = str(path)
            records["opened"].append(self.path)

        def __getattr__(self, name):
            return getattr(self.container, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.container.close()

        def seek(self, timestamp, **kwargs):
            records["seeks"].append(timestamp)
            self.container.seek(timestamp, **kwargs)

        def demux(self, stream):
            for packet in self.container.demux(stream):
                if packet.size:
                    records["packets"].append((self.path, packet.dts))
                yield packet

    monkeypatch.setattr(av, "open", RecordingContainer)
    return records
