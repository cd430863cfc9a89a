"""Extra inputs, such as hand masks: their registry, validation, checksums and transforms.

An input is an array-like with one row for each frame of a video. DATA.INPUTS selects inputs, and
the model receives the rows of its window's frames as float32.
"""

import hashlib
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glc.cache import Arrays, load_or_compute
from glc.datasets.clips import Clip, DataIssue, Split
from glc.datasets.transforms import View
from glc.errors import GlcError
from glc.registry import Registry

SCAN_CHUNK_BYTES = 2**22  # the rows in memory at once, while a checksum is computed
MAX_COLOR_CHANNELS = 4  # an image with at most this height and more channels is channels-first
InputFunction = Callable[[Path], Any]


class InputKind(StrEnum):
    """How an input is transformed with the frames."""

    IMAGE = "image"
    VECTOR = "vector"
    INVARIANT = "invariant"


class RegisteredInput:
    """A function that opens an input, with the input's kind. `inspect.unwrap` gives the former."""

    def __init__(self, function: InputFunction, kind: InputKind) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.kind = kind

    def __call__(self, video: Path) -> Any:
        return self.function(video)


INPUTS: Registry[RegisteredInput] = Registry("DATA.INPUTS", {})


def register_input(name: str, *, kind: str) -> Callable[[InputFunction], InputFunction]:
    """Return a decorator that registers an extra input.

    The function is called with a video's path, and returns an array-like with one row for each of
    the video's N frames. It needs only `len` and integer indexing, so it can be a memory map. The
    model receives the rows as float32, with unscaled values.

    Args:
        name: The entry of DATA.INPUTS that selects the input.
        kind: "image" for (N, h, w) or (N, h, w, C) that covers the whole frame at any resolution,
            and gets the frames' resize, crop and flip. "vector" for (N, ..., D), whose component 0
            is negated by a flip. "invariant" for (N, ...) that is never transformed.
    """
    if kind not in InputKind:
        raise GlcError(
            f"Input '{name}': `kind` must be one of {', '.join(InputKind)}, but is {kind!r}."
        )

    def add_input(function: InputFunction) -> InputFunction:
        INPUTS.register(name)(RegisteredInput(function, InputKind(kind)))
        return function

    return add_input


def get_input_kinds(names: Iterable[str]) -> dict[str, InputKind]:
    """Return each input's kind by name. Raise GlcError if a name is not registered."""
    return {name: INPUTS[name].kind for name in names}


class InputRegistrations:
    """Registers the inputs `names` wherever it is unpickled, since a worker imports no plugin."""

    def __init__(self, names: Iterable[str]) -> None:
        self.entries = {name.lower(): INPUTS[name] for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.entries = state["entries"]
        INPUTS.entries.update(self.entries)


class InputArray:
    """One input of one video, whose rows are validated as they are read.

    Args:
        name: The registered name.
        array: An array-like with a row for each frame.
        frame_count: The number of frames in the video.
        origin: The video's name in error messages.
    """

    def __init__(self, name: str, array: Any, frame_count: int, origin: object) -> None:
        self.kind = INPUTS[name].kind
        self.array = array
        self.label = f"Input '{name}' of {origin}"
        try:
            row_count = len(array)
        except TypeError:
            raise GlcError(
                f"{self.label} is {type(array).__name__}, but must be an array-like with a row for "
                "each frame."
            ) from None
        if row_count != frame_count:
            raise GlcError(
                f"{self.label} has {row_count} rows, but there are {frame_count} frames."
            )
        self.row_shape = self._read_row(0).shape
        self._check_row_shape()

    def _check_row_shape(self) -> None:
        shape = self.row_shape
        is_channels_first = len(shape) == 3 and shape[0] <= MAX_COLOR_CHANNELS < shape[2]
        if self.kind is InputKind.IMAGE and (len(shape) not in (2, 3) or is_channels_first):
            expected = "(height, width) or (height, width, channels)"
        elif self.kind is InputKind.VECTOR and not shape:
            expected = "(..., components), with x as component 0"
        elif 0 in shape:
            expected = "non-empty"
        else:
            return
        raise GlcError(
            f"{self.label} has rows of shape {shape}, but for kind '{self.kind}' they must be "
            f"{expected}."
        )

    def _read_row(self, index: int) -> np.ndarray:
        try:
            row = np.asarray(self.array[index])
        except Exception as error:  # from a plugin's array-like
            raise GlcError(f"{self.label} cannot be read at frame {index}: {error!r}") from error
        if row.dtype.kind not in "buif":
            raise GlcError(f"{self.label} has dtype {row.dtype}, but must be boolean or numeric.")
        return row

    def _get_memory_map(self) -> mmap.mmap | None:
        """Return the read-only file mapping, if the array is an unsliced `np.memmap` of one."""
        is_read_only = isinstance(self.array, np.memmap) and self.array.mode == "r"
        return self.array.base if is_read_only and isinstance(self.array.base, mmap.mmap) else None

    def read_rows(self, indices: Sequence[int]) -> np.ndarray:
        """Return the rows (T, ...) of these frames, in their stored dtype."""
        rows = [self._read_row(index) for index in indices]
        for index, row in zip(indices, rows, strict=True):
            if row.shape != self.row_shape:
                raise GlcError(
                    f"{self.label} has shape {row.shape} at frame {index}, but {self.row_shape} at "
                    "frame 0."
                )
        stacked = np.stack(rows)
        if stacked.dtype.kind == "f":
            is_valid = (np.abs(stacked) <= np.finfo(np.float32).max).reshape(len(rows), -1).all(1)
            if not is_valid.all():
                raise GlcError(
                    f"{self.label} has NaN or Inf at frame {indices[is_valid.argmin()]}."
                )
        if (memory_map := self._get_memory_map()) is not None:
            memory_map.madvise(mmap.MADV_DONTNEED)  # or resident memory would grow with the file
        return stacked

    def compute_checksum(self) -> str:
        """Validate and hash every row. A memory-mapped file is read again only if it changes."""

        def scan_rows() -> Arrays:
            digest = hashlib.sha256(repr(self.row_shape).encode())
            chunk_length = max(SCAN_CHUNK_BYTES // self._read_row(0).nbytes, 1)
            indices = range(len(self.array))
            for start in indices[::chunk_length]:
                digest.update(self.read_rows(indices[start : start + chunk_length]).tobytes())
            return {"checksum": np.array(digest.hexdigest()[:16])}

        array = self.array
        if self._get_memory_map() is None or array.filename is None:
            return str(scan_rows()["checksum"])
        layout = repr((array.offset, array.shape, array.strides, array.dtype))
        cache_name = f"inputs/{hashlib.sha256(layout.encode()).hexdigest()[:16]}"
        return str(load_or_compute(cache_name, [Path(array.filename)], scan_rows)["checksum"])


def open_inputs(names: Sequence[str], video: Path) -> dict[str, InputArray]:
    """Call the registered function of each input on `video`."""
    if not names:
        return {}
    from glc.video import probe  # deferred, so that a pack can be read without PyAV

    frame_count = len(probe(video, fps=1))  # which does not depend on the frame rate
    arrays = {}
    for name in names:
        function = INPUTS[name]
        try:
            array = function(video)
        except Exception as error:  # from a plugin's function
            raise GlcError(
                f"Input '{name}' of {video} cannot be read: {type(error).__name__}: {error}"
            ) from error
        arrays[name] = InputArray(name, array, frame_count, video)
    return arrays


def wrap_inputs(
    names: Sequence[str], arrays: Mapping[str, Any], frame_count: int
) -> dict[str, InputArray]:
    """Validate the `inputs` argument of a function that takes `frame_count` frames in memory."""
    if set(arrays) != set(names):
        raise GlcError(
            f"`inputs` has the keys {list(arrays)}, but the model's DATA.INPUTS is {list(names)}."
        )
    return {name: InputArray(name, arrays[name], frame_count, "`inputs`") for name in names}


def read_input_rows(arrays: Mapping[str, InputArray], indices: Sequence[int]) -> Arrays:
    """Return each input's rows (T, ...) at these frame indices, by name."""
    return {name: array.read_rows(indices) for name, array in arrays.items()}


def compute_input_checksums(arrays: Mapping[str, InputArray]) -> dict[str, str]:
    """Validate every row of each input, and return the checksums by name."""
    return {name: array.compute_checksum() for name, array in arrays.items()}


def add_input_checksums(split: Split, names: Sequence[str]) -> Split:
    """Return `split` with each clip's `input_checksums`. An invalid input is a fatal issue."""
    if not get_input_kinds(names):
        return split
    checksums: dict[Path, dict[str, str]] = {}
    first_shapes: dict[str, tuple[tuple[int, ...], Path]] = {}
    issues = []
    for video in dict.fromkeys(clip.video for clip in split.clips):
        try:
            arrays = open_inputs(names, video)
            for name, array in arrays.items():
                # Images may differ in resolution, since they are resized.
                shape = array.row_shape[2:] if array.kind is InputKind.IMAGE else array.row_shape
                expected, first_video = first_shapes.setdefault(name, (shape, video))
                if shape != expected:
                    raise GlcError(
                        f"{array.label} has the channel shape {shape}, but that of {first_video} "
                        f"has {expected}."
                    )
            checksums[video] = compute_input_checksums(arrays)
        except GlcError as error:
            issues.append(DataIssue(str(error), name=str(video), clip_count=0))
    clips = [
        replace(clip, input_checksums=checksums[clip.video])
        for clip in split.clips
        if clip.video in checksums
    ]
    return replace(split, clips=clips, skipped=split.skipped + issues)


def get_input_ids(clips: Iterable[Clip]) -> list[str]:
    """Return a string for each input of each clip, which changes with its data."""
    return [
        f"{clip.name} {name} {checksum}"
        for clip in clips
        for name, checksum in clip.input_checksums.items()
    ]


def map_channels(function: Callable[[np.ndarray], np.ndarray], images: np.ndarray) -> np.ndarray:
    """Apply a function of float32 images (T, H, W) to each channel of (T, H, W) or (T, H, W, C)."""
    if images.ndim == 3:
        return function(np.ascontiguousarray(images, np.float32))
    return np.stack([map_channels(function, image) for image in np.moveaxis(images, 3, 0)], 3)


def transform_inputs(
    inputs: Arrays, transform_images: Callable[[np.ndarray], np.ndarray], flip: bool
) -> dict[str, Tensor]:
    """Return each input's rows (T, ...) as a float32 tensor, transformed as its kind requires.

    Args:
        inputs: The rows by name.
        transform_images: The frames' spatial transform, including any flip, for (T, H, W).
        flip: Whether the frames are flipped.
    """
    tensors = {}
    for name, kind in get_input_kinds(inputs).items():
        if kind is InputKind.IMAGE:
            rows = map_channels(transform_images, inputs[name])
        else:
            rows = inputs[name].astype(np.float32)
        if kind is InputKind.VECTOR and flip:
            rows[..., 0] *= -1
        tensors[name] = torch.from_numpy(rows)
    return tensors


def apply_view(inputs: Arrays, view: View) -> dict[str, Tensor]:
    """Return each input's rows (T, ...) as the model receives them with frames in `view`."""
    return transform_inputs(inputs, lambda images: view.pixels(list(images)), view.flip)
