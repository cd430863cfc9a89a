"""glc predict VIDEO... --weights WEIGHTS --out DIR"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glc.errors import GlcError

WEIGHTS_HELP = "a weights file, a run directory, egtea, ego4d, gbvs or hf://owner/repository"
NO_CALIBRATION_MESSAGE = (
    "These weights have no calibration, so their error is unknown and radius_90_px is empty. "
    "`glc crossval --refit` on recordings with measured gaze writes calibrated weights."
)


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add the options of `load_predictor` that `glc predict` and `glc live` share."""
    parser.add_argument("--weights", required=True, help=WEIGHTS_HELP)
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16", "int8"), help="default: float32"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "videos",
        type=Path,
        nargs="+",
        metavar="VIDEO",
        help="video files, or directories to search",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="where to write each video's NAME.csv, mirroring the tree of a directory",
    )
    parser.add_argument("--overlay", action="store_true", help="also write NAME.overlay.mp4")
    parser.add_argument("--fixations", action="store_true", help="also write NAME.fixations.csv")
    parser.add_argument("--heatmaps", action="store_true", help="also write NAME.heatmaps.npy")
    parser.add_argument(
        "--fps", type=float, help="read each directory of images as a video at this frame rate"
    )
    parser.add_argument(
        "--every",
        type=int,
        default=1,
        metavar="N",
        help="run the model on about one frame in N, and interpolate the others (default: 1)",
    )
    parser.add_argument(
        "--compile", action="store_true", help="use torch.compile, which speeds up long jobs"
    )


def run(arguments: Namespace) -> None:
    from glc.inference import predict_videos

    summary = predict_videos(
        arguments.weights,
        arguments.videos,
        arguments.out,
        overlay=arguments.overlay,
        fixations=arguments.fixations,
        heatmaps=arguments.heatmaps,
        fps=arguments.fps,
        every=arguments.every,
        precision=arguments.precision,
        device=arguments.device,
        compile=arguments.compile,
        plugins=arguments.plugin,
    )
    if summary.rank == 0:
        print(
            f"{summary.predicted_count} predicted, {summary.skipped_count} already done, "
            f"{summary.failed_count} failed. Results are in {arguments.out}"
        )
        print(summary.calibration.describe() if summary.calibration else NO_CALIBRATION_MESSAGE)
        if summary.failed_count:
            input_count = summary.predicted_count + summary.skipped_count + summary.failed_count
            raise GlcError(f"{summary.failed_count} of {input_count} inputs failed: see above.")
