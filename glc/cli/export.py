"""glc export --weights FILE --out FILE.onnx [--int8] [--split | --streaming]"""

from argparse import ArgumentParser, Namespace

from glc.cli.predict import WEIGHTS_HELP
from glc.fileio import expand_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", required=True, help=WEIGHTS_HELP)
    parser.add_argument(
        "--out", type=expand_path, required=True, metavar="FILE.onnx", help="the output file"
    )
    parser.add_argument("--int8", action="store_true", help="quantize the linear layers to int8")
    graph_options = parser.add_mutually_exclusive_group()
    graph_options.add_argument(
        "--split",
        action="store_true",
        help="write the frame encoder and the head as separate subgraphs, so that `glc predict` "
        "encodes each frame once",
    )
    graph_options.add_argument(
        "--streaming",
        action="store_true",
        help="for a causal model, write a graph that maps one frame and a state to the gaze point",
    )


def run(arguments: Namespace) -> None:
    from glc.inference import export, load_predictor

    difference = export(
        load_predictor(arguments.weights, "cpu"),
        arguments.out,
        int8=arguments.int8,
        split=arguments.split,
        streaming=arguments.streaming,
    )
    print(
        f"Wrote {arguments.out} ({arguments.out.stat().st_size / 1e6:.1f} MB). On synthetic clips "
        f"its heatmaps differ from PyTorch's by {difference:.4%} of their probability mass."
    )
