"""Generation of synthetic egocentric datasets, for the demo and the tests.

Similar objects drift over a table while the camera turns. A hand points at one of them, which is
the gaze target. Its position, color and brightness do not distinguish it from the others.
"""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from glc.datasets.clips import SYNTHETIC_MARKER
from glc.datasets.readers.egtea import EGTEA_FPS, GAZE_RESOLUTION
from glc.fileio import atomic_write, write_text
from glc.video import Mp4Writer

SIZE = (128, 96)
FPS = 24
OBJECT_COUNT = 4
OBJECT_RADIUS = 0.085  # in image heights
SACCADE_DURATION_S = 0.2  # of both the eye and the hand
SKIN_COLOR = (224, 160, 120)
COLORS = [(220, 50, 50), (50, 90, 230), (240, 220, 50), (150, 60, 200), (250, 250, 250)]
ACTION_CLASS_COUNT = 2 * len(COLORS)  # the target's color and shape
ACTION_CLIP_FRAMES = EGTEA_FPS  # one second, the minimum time between two saccades
BEGAZE_HEADER = "Time\tType\tB POR X [px]\tB POR Y [px]\tFrame\tB Event Info"


class Scene:
    """A random scene. Positions are (x, y), normalized to the image, and times are in seconds.

    Args:
        seed: The seed, which determines everything.
        seconds: The minimum duration for which gaze targets are generated.
    """

    def __init__(self, seed: int | list[int], seconds: float = 5.0) -> None:
        rng = np.random.default_rng(seed)
        self.rest_positions = _sample_separated_positions(rng)
        self.colors = [COLORS[index] for index in rng.integers(len(COLORS), size=OBJECT_COUNT)]
        self.is_round = rng.random(OBJECT_COUNT) < 0.5
        # The oscillation of each object and, in the last row, of the camera.
        self.phases = rng.uniform(0, 2 * np.pi, (OBJECT_COUNT + 1, 2))
        self.speeds = rng.uniform(0.8, 2.0, (OBJECT_COUNT + 1, 2))
        self.saccade_times = np.cumsum(rng.uniform(1.0, 2.0, int(seconds) + 2))
        target_steps = rng.integers(1, OBJECT_COUNT, len(self.saccade_times) + 1)
        self.targets = rng.permutation(OBJECT_COUNT)[np.cumsum(target_steps) % OBJECT_COUNT]
        self.shoulder = np.array([rng.uniform(0.1, 0.9), 1.5])
        texture = rng.normal(0, 1, (12, 16, 1)) * 14 + rng.uniform(55, 105, 3)
        texture = cv2.resize(texture, (256, 192), interpolation=cv2.INTER_CUBIC)
        self.background = (texture + rng.normal(0, 4, (192, 256, 1))).clip(0, 255).astype(np.uint8)

    def _interpolate_target(
        self, positions: np.ndarray, time: float, duration: float
    ) -> np.ndarray:
        """Return the target's row of `positions`, eased from the last target's over `duration`."""
        index = int(np.searchsorted(self.saccade_times, time, "right"))
        progress = min((time - self.saccade_times[index - 1]) / duration, 1) if index else 1
        eased = progress**2 * (3 - 2 * progress)
        previous = positions[self.targets[max(index - 1, 0)]]
        return np.asarray(previous + eased * (positions[self.targets[index]] - previous))

    def get_camera_offset(self, time: float) -> np.ndarray:
        """Return the camera's (2,) offset. It sways, and slowly follows the gaze part way."""
        sway = 0.015 * np.sin(self.speeds[-1] * time + self.phases[-1])
        target = self._interpolate_target(self.rest_positions, time, 0.9)
        return np.asarray(sway + 0.2 * (target - (0.5, 0.4)))

    def get_object_positions(self, time: float) -> np.ndarray:
        """Return the (OBJECT_COUNT, 2) object centers."""
        drift = 0.03 * np.sin(self.speeds[:-1] * time + self.phases[:-1])
        return np.asarray(self.rest_positions + drift + (0, 0.03) - self.get_camera_offset(time))

    def get_gaze(self, time: float) -> np.ndarray:
        """Return the (2,) gaze position."""
        return self._interpolate_target(self.get_object_positions(time), time, SACCADE_DURATION_S)

    def get_gaze_event(self, time: float) -> str:
        """Return "fixation" or "saccade"."""
        is_active = (time >= self.saccade_times) & (time < self.saccade_times + SACCADE_DURATION_S)
        return "saccade" if is_active.any() else "fixation"

    def render_hand_mask(self, time: float, size: tuple[int, int] = SIZE) -> np.ndarray:
        """Return the hand's (H, W) uint8 opacity. The finger stops short of the target."""
        mask = np.zeros(size[::-1], np.uint8)
        target = self.get_gaze(time) * size
        shoulder = self.shoulder * size
        direction = (shoulder - target) / np.linalg.norm(shoulder - target)
        tip, palm = (target + direction * size[1] * distance for distance in (0.15, 0.31))
        for start, end, width in [(tip, palm, 0.04), (palm, palm, 0.16), (palm, shoulder, 0.11)]:
            thickness = round(width * size[1])
            cv2.line(mask, _to_subpixels(start), _to_subpixels(end), 255, thickness, cv2.LINE_AA, 4)
        return mask

    def render(self, time: float, size: tuple[int, int] = SIZE) -> np.ndarray:
        """Return the (H, W, 3) RGB frame."""
        left, top = (self.get_camera_offset(time) + 0.5) * (128, 96)
        image_to_background = np.array([[128 / size[0], 0, left], [0, 96 / size[1], top]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        image = cv2.warpAffine(self.background, image_to_background, size, flags=flags)
        opacity = self.render_hand_mask(time, size).astype(np.float32) / 255
        image = cv2.blendLinear(image, np.full_like(image, SKIN_COLOR), 1 - opacity, opacity)
        radius = OBJECT_RADIUS * size[1]
        centers = self.get_object_positions(time) * size
        for center, color, is_round in zip(centers, self.colors, self.is_round, strict=True):
            if is_round:
                cv2.circle(
                    image, _to_subpixels(center), round(16 * radius), color, -1, cv2.LINE_AA, 4
                )
            else:
                top_left = _to_subpixels(center - 0.85 * radius)
                bottom_right = _to_subpixels(center + 0.85 * radius)
                cv2.rectangle(image, top_left, bottom_right, color, -1, cv2.LINE_AA, 4)
        return image


def _sample_separated_positions(rng: np.random.Generator) -> np.ndarray:
    """Return (OBJECT_COUNT, 2) positions that are more than 0.3 apart, by rejection sampling."""
    while True:
        positions = rng.uniform((0.08, 0.08), (0.92, 0.72), (OBJECT_COUNT, 2))
        distances = np.linalg.norm(positions[:, None] - positions, axis=2)
        if (distances + np.eye(OBJECT_COUNT)).min() > 0.3:
            return positions


def _to_subpixels(point: np.ndarray) -> tuple[int, int]:
    """Convert pixels to OpenCV's fixed-point coordinates, with a `shift` of 4 bits."""
    return round(16 * (point[0] - 0.5)), round(16 * (point[1] - 0.5))


def _write_video(path: Path, scene: Scene, times: np.ndarray, fps: float, **options: Any) -> None:
    with (
        atomic_write(path) as temporary_path,
        Mp4Writer(temporary_path, SIZE, fps, threads="1", **options) as writer,
    ):
        for time in times:
            writer.write(scene.render(time))


def _write_recording(directory: Path, scene: Scene, seconds: float) -> None:
    """Write video.mp4 and then gaze.csv, in the generic recording format."""
    times = np.arange(round(seconds * FPS)) / FPS
    _write_video(directory / "video.mp4", scene, times, FPS, g="12")
    rows = ["time_s,x,y,type"]
    for time in times:
        x, y = scene.get_gaze(time)
        rows.append(f"{time:.4f},{x:.4f},{y:.4f},{scene.get_gaze_event(time)}")
    write_text(directory / "gaze.csv", "\n".join(rows) + "\n")


def write_masks(directory: Path, scene: Scene, seconds: float, every: int) -> None:
    """Write the hand mask of one frame in `every`, as PNG files named by frame index."""
    for index in range(0, round(seconds * FPS), every):
        path = directory / f"{index:06}.png"
        if not path.exists():
            with atomic_write(path) as temporary_path:
                _, encoded = cv2.imencode(".png", scene.render_hand_mask(index / FPS))
                temporary_path.write_bytes(encoded.tobytes())


def write_dataset(
    root: str | Path, train: int = 160, test: int = 40, seconds: float = 5.0, mask_stride: int = 0
) -> None:
    """Write a gaze dataset for DATA.DATASET recordings. Existing recordings are kept.

    Args:
        root: The output directory.
        train: The number of recordings in train/.
        test: The number of recordings in test/.
        seconds: The duration of each recording.
        mask_stride: The frame stride of the hand masks in masks/, or 0 for no masks.
    """
    write_text(Path(root, SYNTHETIC_MARKER), "")
    for split_index, (split, count) in enumerate({"train": train, "test": test}.items()):
        for index in range(count):
            directory = Path(root, split, f"synthetic_{split}_{index:03}")
            seed = [split_index, index]
            if not (directory / "gaze.csv").exists():
                _write_recording(directory, Scene(seed, seconds), seconds)
            if mask_stride:
                mask_directory = Path(root, "masks", directory.name)
                write_masks(mask_directory, Scene(seed, seconds), seconds, mask_stride)


def _write_action_recording(root: Path, participant: int, clip_count: int) -> str:
    """Write a recording's videos and gaze log. Returns its lines: clip, action, verb and noun."""
    recording = f"P{participant:02}-R01-Synthetic"
    annotations = ""
    gaze_rows = [BEGAZE_HEADER]
    for index in range(clip_count):
        scene = Scene([2, participant, index], seconds=1)
        times = scene.saccade_times[0] + np.arange(ACTION_CLIP_FRAMES) / EGTEA_FPS
        target = scene.targets[1]
        action = 2 * COLORS.index(scene.colors[target]) + scene.is_round[target] + 1
        first_frame = index * ACTION_CLIP_FRAMES
        name = (
            f"{recording}-{1000 * index}-{1000 * (index + 1)}"
            f"-F{first_frame + 1:06}-F{first_frame + ACTION_CLIP_FRAMES:06}"
        )
        video = root / "cropped_clips" / recording / f"{name}.mp4"
        if not video.exists():
            _write_video(video, scene, times, EGTEA_FPS)
        annotations += f"{name} {action} 1 {action}\n"
        for frame, time in enumerate(times, first_frame):
            x, y = scene.get_gaze(time) * GAZE_RESOLUTION
            gaze_rows.append(
                f"{frame * 10**6 // EGTEA_FPS}\tSMP\t{x:.2f}\t{y:.2f}\t{frame}\t"
                f"{scene.get_gaze_event(time).title()}"
            )
    write_text(root / "gaze_data" / f"{recording}.txt", "\n".join(gaze_rows) + "\n")
    return annotations


def write_action_dataset(root: Path, recordings: int = 24, clips: int = 20) -> None:
    """Write an action dataset in the EGTEA layout, or complete an interrupted one.

    Each of the three splits tests on a different quarter of the recordings.

    Args:
        root: The output directory. A complete dataset in it is kept.
        recordings: The number of recordings, each of its own participant.
        clips: The number of one-second clips in each recording.
    """
    write_text(root / SYNTHETIC_MARKER, "")
    directory = root / "action_annotation"
    if (directory / "test_split3.txt").exists():
        return
    annotations = {p: _write_action_recording(root, p, clips) for p in range(1, recordings + 1)}
    for split in (1, 2, 3):
        for subset in ("train", "test"):
            texts = [t for p, t in annotations.items() if (p % 4 == split) == (subset == "test")]
            write_text(directory / f"{subset}_split{split}.txt", "".join(texts))
