"""Writers of small recordings in the trackers' formats."""

from fractions import Fraction

import av
import cv2
import numpy as np

NEON_START_NS = 1_746_606_988_948_379_294


def write_video(
    path, frame_count=30, size=(64, 48), fps=30, gray_count=0, pts=None, marker_positions=None
):
    """Write an MP4 file of a dim horizontal gradient.

    Args:
        path: The file to create.
        frame_count: The number of frames, unless `pts` is given.
        size: The width and height.
        fps: The frame rate.
        gray_count: How many frames at the start are uniformly gray.
        pts: Each frame's timestamp, in units of 1 / `fps`.
        marker_positions: Where to draw a ring in each frame, as (T, 2) in [0, 1].
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    gradient = np.broadcast_to(np.linspace(20, 90, size[0])[:, None], (size[1], size[0], 3))
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", fps, {"preset": "ultrafast"})
        stream.codec_context.width, stream.codec_context.height = size
        for index, timestamp in enumerate(range(frame_count) if pts is None else pts):
            image = np.full_like(gradient, 128) if index < gray_count else gradient + index % 7
            image = np.ascontiguousarray(image, np.uint8)
            if marker_positions is not None:
                center = (marker_positions[index] * size).astype(int).tolist()
                cv2.circle(image, center, 15, (255, 0, 0), 2)
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts = int(timestamp)
            frame.time_base = Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_table(path, columns, separator=","):
    """`columns` maps each name to its values, or to one value for all rows."""
    row_count = max(np.size(values) for values in columns.values())
    cells = [np.broadcast_to(values, row_count).tolist() for values in columns.values()]
    rows = [separator.join(map(str, row)) for row in [columns, *zip(*cells, strict=True)]]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(rows) + "\n")
    return path


def write_generic(directory, frame_count=30, times=None, x=0.4, y=0.6, **video_options):
    """Write video.mp4 and gaze.csv. By default there is one sample for each frame."""
    times = np.arange(frame_count) / 30 if times is None else times
    write_table(directory / "gaze.csv", {"time_s": times, "x": x, "y": y})
    write_video(directory / "video.mp4", frame_count, **video_options)
    return directory


def write_pupil_export(directory, frame_times, times, confidence=1.0):
    """Write a Pupil Player export with gaze at (0.4, 0.7) from the top left."""
    write_video(directory / "world.mp4", len(frame_times))
    write_table(directory / "world_timestamps.csv", {"# timestamps [seconds]": frame_times})
    columns = {"gaze_timestamp": times, "confidence": confidence}
    write_table(directory / "gaze_positions.csv", columns | {"norm_pos_x": 0.4, "norm_pos_y": 0.3})
    return directory


def write_neon_export(
    directory, video_stem="video", camera="world", events=None, frame_count=30, **video_options
):
    """Write a Neon export with gaze at the camera pixel (1200, 900). `events` adds columns."""
    write_video(directory / f"{video_stem}.mp4", frame_count, **video_options)
    times = {"timestamp [ns]": NEON_START_NS + np.arange(frame_count) * 33_333_333}
    write_table(directory / f"{camera}_timestamps.csv", times)
    gaze = {"gaze x [px]": 1200, "gaze y [px]": 900}
    write_table(directory / "gaze.csv", times | gaze | (events or {}))
    return directory


def write_egtea(root, clips, log_frame_count):
    """`clips` maps a split to tuples of (recording, first_frame, last_frame, frame_count)."""
    (root / "action_annotation").mkdir(parents=True)
    for split, entries in clips.items():
        lines = []
        for recording, first_frame, last_frame, frame_count in entries:
            name = f"{recording}-0-1-F{first_frame:06}-F{last_frame:06}"
            write_video(root / "cropped_clips" / recording / f"{name}.mp4", frame_count, fps=24)
            log = {"Type": "SMP", "L POR X [px]": 640, "L POR Y [px]": 480}
            log |= {"Frame": np.arange(log_frame_count), "L Event Info": "Fixation"}
            write_table(root / "gaze_data" / f"{recording}.txt", log, "\t")
            lines.append(f"{name} 1 1 1\n")
        (root / "action_annotation" / f"{split}_split1.txt").write_text("".join(lines))
    return root
