"""glc live SOURCE --weights WEIGHTS"""

import json
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from pathlib import Path

from glc.cli.predict import add_model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a camera index, a stream URL, a video file, a named pipe, or - for stdin",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--save", type=Path, metavar="FILE.mp4", help="also record the overlay, to a new file"
    )


def run(arguments: Namespace) -> None:
    from glc.inference import GazeStream, load_predictor
    from glc.inference.recorder import open_overlay_recorder
    from glc.inference.stream import predict_live

    try:
        with ExitStack() as stack:
            if arguments.save:
                # SIGTERM must also finalize the recording.
                previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
                stack.callback(signal.signal, signal.SIGTERM, previous_handler)
                record_frame = stack.enter_context(open_overlay_recorder(arguments.save))
            model = load_predictor(
                arguments.weights, arguments.device, precision=arguments.precision
            )
            predictions = predict_live(GazeStream(model), arguments.source)
            stack.enter_context(closing(predictions))
            for frame_index, estimate, delay_seconds, image in predictions:
                if arguments.save:
                    record_frame(image, estimate)
                radius = estimate.radius_90_px
                record = {
                    "frame": frame_index,
                    "time_s": round(estimate.time, 6),
                    "x": round(estimate.point[0], 2),
                    "y": round(estimate.point[1], 2),
                    "confidence": round(estimate.confidence, 4),
                    "delay_s": round(delay_seconds, 4),
                    "radius_90_px": None if radius is None else round(radius, 2),
                }
                print(json.dumps(record), flush=True)
    except BrokenPipeError:
        # The reader closed stdout. Redirect it, or the flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
