"""The metadata stored with weights: how they were trained, and how far a run has progressed.

It is stored in one JSON object, the `notes` field of docs/formats.md.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

NO_PLUGINS = ""  # stored as null, since a missing key means unknown
# A gaze window: its hash, its first frame in the video, and whether it contains a saccade.
Anchor = tuple[int, int, bool]


class SourceRecord(TypedDict, total=False):
    """The frames that were used of one video file or published recording."""

    ranges: list[list[int]]  # sorted, disjoint [start, stop)
    anchors: list[Anchor]
    frame_count: int  # of the whole video
    thumbnail: str  # the hexadecimal RGB pixels of its middle frame
    packets_checksum: str  # of its compressed frames' sizes
    published_splits: list[str]  # whose training lists contain all of the clips


FrameRecord = dict[str, SourceRecord]  # by video fingerprint or published recording


@dataclass(frozen=True)
class Calibration:
    """The scale of `radius_90_px`, and the mean errors on the held-out frames that set it.

    Attributes:
        factor: `radius_90_px` divided by the radius that contains 90% of a frame's heatmap.
        held_out: "participant" if the participants are known and none was trained on, or else
            "recording".
        group_count: The number of held-out participants or recordings.
        frame_count: The number of held-out fixation frames.
        error: The model's mean error, in `unit`.
        prior_error: Center Prior's on the same frames. None if there were no clips to fit it to.
        unit: "degrees" if every frame's camera is known, or else "percent" of the frame's width.
    """

    factor: float
    held_out: str
    group_count: int
    frame_count: int
    error: float
    prior_error: float | None
    unit: str

    def describe(self) -> str:
        """Return one sentence with both errors and what was held out."""
        unit = " degrees" if self.unit == "degrees" else "% of the frame's width"
        groups = f"{self.group_count} held-out {self.held_out}{'s' * (self.group_count != 1)}"
        sentence = f"On {groups}, the mean error was {self.error:.2f}{unit}"
        if self.prior_error is not None:
            sentence += f" (Center Prior: {self.prior_error:.2f})"
        if self.held_out == "recording":
            sentence += "; their wearers may have been in training, so a new wearer's may be larger"
        return f"{sentence}."


@dataclass(frozen=True)
class Provenance:
    """What a set of weights was trained on. None means unknown.

    Attributes:
        labels_checksum: Hash of the training clips' names and labels.
        validation_labels_checksum: The same for the validation clips.
        videos_checksum: Hash of the training clips' videos and frame ranges.
        train_split_checksum: Hash of the training clips' names, which identifies published splits.
        plugins_checksum: Hash of the plugins' source code, or `NO_PLUGINS`.
        start_checksum: Fingerprint of the initial weights, or "scratch" or "pretrained".
        training_clips: The ID of every clip trained on, including by the initial weights.
        training_frames: The frames trained on, including by the initial weights.
        validation_frames: The frames that selected an epoch or threshold, likewise.
        published_splits: The built-in splits whose training clips were also trained on.
        has_unknown_clips: Whether clips that are not recorded here may have influenced the weights.
        participants: A hash of each training or validation participant's name.
        trained_on: A summary for users: `dataset`, `clips`, `recordings` and `synthetic`.
        resumed_changes: What changed during the run, under TRAIN.RESUME_CHANGED.
        validation: The validation metrics of the selected epoch.
        calibration: The scale of `radius_90_px`, which holds for exactly these tensors.
        calibration_frames: The frames that set it, on which coverage is never reported.
        tensors_checksum: Hash of the model's tensors when `load` returned it. It is not stored.
    """

    labels_checksum: str | None = None
    validation_labels_checksum: str | None = None
    videos_checksum: str | None = None
    train_split_checksum: str | None = None
    plugins_checksum: str | None = None
    start_checksum: str | None = None
    training_clips: list[str] | None = None
    training_frames: FrameRecord | None = field(default=None, repr=False)
    validation_frames: FrameRecord | None = field(default=None, repr=False)
    published_splits: list[str] | None = None
    has_unknown_clips: bool | None = None
    participants: list[str] | None = None
    trained_on: dict[str, Any] | None = None
    resumed_changes: list[str] | None = None
    validation: dict[str, Any] | None = None
    calibration: Calibration | None = None
    calibration_frames: FrameRecord | None = field(default=None, repr=False)
    tensors_checksum: str | None = field(default=None, compare=False, repr=False)

    def select_inherited(self) -> "Provenance":
        """Return the record of clips, which further training leaves true."""
        return Provenance(
            training_clips=self.training_clips,
            training_frames=self.training_frames,
            validation_frames=self.validation_frames,
            published_splits=self.published_splits,
            has_unknown_clips=self.has_unknown_clips,
            participants=self.participants,
            trained_on=self.trained_on,
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Provenance":
        values = {name: stored.get(name) for name in cls.__dataclass_fields__}
        if "plugins_checksum" in stored and stored["plugins_checksum"] is None:
            values["plugins_checksum"] = NO_PLUGINS
        if values["calibration"]:
            values["calibration"] = Calibration(**values["calibration"])
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        del values["tensors_checksum"]
        stored = {name: value for name, value in values.items() if value is not None}
        if self.plugins_checksum == NO_PLUGINS:
            stored["plugins_checksum"] = None
        if self.calibration:
            stored["calibration"] = asdict(self.calibration)
        return stored


@dataclass
class TrainState:
    """Everything but tensors that a run needs to resume.

    Attributes:
        step: The number of completed steps.
        best_score: The highest validation score so far.
        best_steps: Each step at which the validation score improved.
        unreadable_clips: The error message of each training clip that failed to load, by name.
        skipped_step_count: The steps skipped because the loss or gradient was NaN or Inf.
        consecutive_skipped_count: How many of the latest steps were skipped.
        random_parameters: Parameters that were not pretrained, which TRAIN.FREEZE_ENCODER trains.
    """

    step: int = 0
    best_score: float | None = None
    best_steps: list[int] = field(default_factory=list)
    unreadable_clips: dict[str, str] = field(default_factory=dict)
    skipped_step_count: int = 0
    consecutive_skipped_count: int = 0
    random_parameters: list[str] | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TrainState":
        skipped_steps = stored.get("skipped_steps", {})
        return cls(
            step=stored.get("step", 0),
            best_score=stored.get("best"),
            best_steps=stored.get("best_steps", []),
            unreadable_clips=stored.get("unreadable", {}),
            skipped_step_count=skipped_steps.get("all", 0),
            consecutive_skipped_count=skipped_steps.get("in_a_row", 0),
            random_parameters=stored.get("not_pretrained"),
        )

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "step": self.step,
            "best": self.best_score,
            "best_steps": self.best_steps or None,
            "unreadable": self.unreadable_clips,
            "skipped_steps": {
                "all": self.skipped_step_count,
                "in_a_row": self.consecutive_skipped_count,
            },
            "not_pretrained": self.random_parameters,
        }
        return {name: value for name, value in stored.items() if value is not None}
