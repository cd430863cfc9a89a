"""glc demo [--task action] [--out DIR] [KEY value ...]"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from glc.config import load_config
from glc.config.loader import check_overrides
from glc.device import diagnose_gpu
from glc.fileio import expand_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=expand_path,
        default="runs/demo",
        metavar="DIR",
        help="the output directory (default: runs/demo)",
    )
    parser.add_argument(
        "--task", choices=("gaze", "action"), default="gaze", help="the task (default: gaze)"
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY value", help="config overrides")


def run(arguments: Namespace) -> None:
    overrides = arguments.overrides
    check_overrides(overrides)
    if gpu_error := diagnose_gpu():
        print(f"Using the CPU, because PyTorch cannot use this machine's GPU: {gpu_error}")
        overrides = ["NUM_GPUS", "0", *overrides]
    run_demo = _run_gaze_demo if arguments.task == "gaze" else _run_action_demo
    run_demo(arguments.out, overrides)
    print(f"Training curves: tensorboard --logdir {arguments.out}")


def _run_gaze_demo(output_directory: Path, overrides: list[str]) -> None:
    from glc.datasets.synthetic import write_dataset
    from glc.engine.tester import test
    from glc.engine.trainer import train

    data_directory = output_directory / "data"
    overrides = ["DATA.PATH_PREFIX", str(data_directory), *overrides]
    configs = {
        name: load_config(
            "demo.yaml",
            [*overrides, "MODEL.MODEL_NAME", name, "OUTPUT_DIR", output_directory / name],
        )
        for name in ("center_prior", "glc")
    }
    print(f"Generating synthetic clips in {data_directory}", flush=True)
    write_dataset(data_directory)
    scores = {}
    for name, cfg in configs.items():
        train(cfg)
        scores[name] = 100 * test(cfg)["f1_full"]
    run_directory = configs["glc"].output_directory
    print(
        f"\nOn unseen synthetic clips, f1_full is {scores['glc']:.1f} for GLC and "
        f"{scores['center_prior']:.1f} for Center Prior.\n"
        f"Heatmaps, with the ground-truth gaze in green: {run_directory / 'predictions.png'}\n"
        f"Precision-recall curve: {run_directory / 'precision_recall.png'}"
    )


def _run_action_demo(output_directory: Path, overrides: list[str]) -> None:
    from glc.datasets.synthetic import ACTION_CLASS_COUNT, write_action_dataset
    from glc.engine.tester import test
    from glc.engine.trainer import train

    data_directory = output_directory / "action_data"
    cfg = load_config(
        "demo/action.yaml",
        ["DATA.PATH_PREFIX", data_directory, *overrides, "OUTPUT_DIR", output_directory / "action"],
    )
    print(f"Generating synthetic clips in {data_directory}", flush=True)
    write_action_dataset(data_directory)
    train(cfg)
    accuracy = 100 * test(cfg)["top1"]
    print(
        f"\nOn unseen synthetic clips, top-1 accuracy is {accuracy:.1f}. "
        f"Chance is {100 / ACTION_CLASS_COUNT:.1f}.\n"
        f"Per-clip predictions: {cfg.output_directory / 'clips.csv'}"
    )
