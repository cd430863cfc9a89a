"""glc visualize --weights FILE... --out IMAGE [--heads] [--video FILE | KEY value ...]

glc visualize --compare RUN... --worst N [--metric NAME] [--names NAME...] --out IMAGE
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glc.config import load_config, override_config
from glc.errors import GlcError
from glc.fileio import expand_path

OPTION_RANGES = {"frames": (1, 32), "worst": (1, 32), "height": (32, 1080)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        "--compare",
        required=True,
        nargs="+",
        type=Path,
        metavar="FILE",
        help="the models to draw: weights files, names of released weights, or run directories; "
        "with --worst, the directories of runs, sweeps or results",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=expand_path,
        metavar="IMAGE",
        help="the .png, .jpg or .pdf to write",
    )
    parser.add_argument(
        "--worst", type=int, metavar="N", help="draw the N worst test frames of the first row"
    )
    parser.add_argument(
        "--metric", metavar="NAME", help="with --worst: the per-frame metric (default: aae)"
    )
    parser.add_argument(
        "--names",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the label of each row, separated by spaces or commas",
    )
    parser.add_argument(
        "--heads", action="store_true", help="draw each GLC head's attention instead of the gaze"
    )
    parser.add_argument(
        "--video", type=expand_path, metavar="FILE", help="a video to use instead of a dataset"
    )
    parser.add_argument(
        "--cfg", metavar="FILE", help="the dataset's config (default: that of the first weights)"
    )
    parser.add_argument(
        "--split", choices=("train", "val", "test"), help="the dataset split (default: test)"
    )
    parser.add_argument(
        "--clip",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the clips to draw (default: the first and the last)",
    )
    parser.add_argument(
        "--time",
        nargs="+",
        type=float,
        default=[],
        metavar="SECONDS",
        help="the start time of each window within the video or clip (default: 0)",
    )
    parser.add_argument(
        "--frames", type=int, default=8, metavar="N", help="maximum frames per row (default: 8)"
    )
    parser.add_argument(
        "--height", type=int, default=192, metavar="PIXELS", help="frame height (default: 192)"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY value", help="overrides of the dataset's config"
    )


def run(arguments: Namespace) -> None:
    _validate_arguments(arguments)
    if arguments.worst:
        _draw_worst_frames(arguments)
    else:
        _draw_windows(arguments)
    print(f"Wrote {arguments.out}")


def _draw_worst_frames(arguments: Namespace) -> None:
    from glc.experiments.methods import read_methods
    from glc.experiments.worst_frames import build_worst_frame_grid
    from glc.visualization.panels import save_panel_grid

    methods = read_methods(list(map(expand_path, arguments.weights)), arguments.names)
    metric_name = arguments.metric or "aae"
    grid = build_worst_frame_grid(methods, metric_name, arguments.worst, arguments.height)
    save_panel_grid(arguments.out, grid)


def _draw_windows(arguments: Namespace) -> None:
    from glc.experiments.figures import (
        draw_model_comparison,
        get_dataset_positions,
        get_video_positions,
    )
    from glc.experiments.methods import parse_row_names
    from glc.inference.loading import select_device
    from glc.visualization.draw import save_image
    from glc.weights import load

    device = select_device(None)
    names = parse_row_names(arguments.names, list(map(str, arguments.weights)))
    if arguments.names and len(set(names)) < len(names):
        raise GlcError(f"--names must be distinct, but they are {', '.join(names)}.")
    models = {
        name: load(path).to(device) for name, path in zip(names, arguments.weights, strict=True)
    }
    start_times = arguments.time or [0.0]
    if arguments.video:
        windows = get_video_positions(arguments.video, start_times)
    else:
        cfg = (
            load_config(arguments.cfg, arguments.overrides)
            if arguments.cfg
            else override_config(next(iter(models.values())).cfg, arguments.overrides)
        )
        windows = get_dataset_positions(cfg, arguments.split or "test", arguments.clip, start_times)
    image = draw_model_comparison(
        models, windows, arguments.heads, arguments.frames, arguments.height
    )
    save_image(arguments.out, image)


def _validate_arguments(arguments: Namespace) -> None:
    if arguments.out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf"):
        raise GlcError(f"--out: {arguments.out} must end in .png, .jpg or .pdf.")
    for name, (minimum, maximum) in OPTION_RANGES.items():
        value = getattr(arguments, name)
        if value is not None and not minimum <= value <= maximum:
            raise GlcError(f"--{name} is {value}, but must be between {minimum} and {maximum}.")
    dataset_options = [arguments.cfg, arguments.split, arguments.clip, arguments.overrides]
    window_options = [arguments.video, arguments.time, arguments.heads, *dataset_options]
    if arguments.worst and any(window_options):
        raise GlcError(
            "--worst draws the frames of stored test results, and cannot be combined with --video, "
            "--time, --heads, --cfg, --split, --clip or KEY value overrides."
        )
    if arguments.metric and not arguments.worst:
        raise GlcError("--metric requires --worst.")
    if arguments.video and any(dataset_options):
        raise GlcError(
            "--cfg, --split, --clip and KEY value overrides select from a dataset, and cannot be "
            "combined with --video."
        )
