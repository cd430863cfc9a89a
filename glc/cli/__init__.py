"""The `glc` command. Each subcommand is a module with `add_arguments` and `run`.

So that `--help` and config errors are immediate, those modules import PyTorch, NumPy and pandas
only inside `run`.
"""

import argparse
import errno
import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from tqdm import tqdm

import glc
from glc.config.loader import import_plugin
from glc.device import reuse_freed_memory
from glc.errors import GlcError

COMMANDS = {
    "demo": "generate synthetic clips, then train and test a small model on them",
    "predict": "estimate the gaze in every frame of a video",
    "live": "estimate the gaze in real time from a camera, stream, pipe or file",
    "train": "train a model, or resume its training",
    "test": "evaluate trained weights on the test split",
    "run": "train and then test, with the options of the GLC authors' run_net.py",
    "crossval": "cross-validate a model, and compare it with Center Prior",
    "check": "validate a dataset's videos and labels before training",
    "pack": "decode a dataset's frames once and store them, for faster training",
    "export": "export a model to ONNX",
    "visualize": "draw several models' heatmaps, or the attention of the GLC heads",
    "table": "compare runs, or reproduce one of the paper's tables",
}
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _TqdmLogHandler(logging.Handler):
    """Writes log records to stderr without corrupting a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse the command line. Only the selected subcommand's module is imported."""
    parser = argparse.ArgumentParser("glc", description="Egocentric gaze estimation.")
    parser.add_argument("--version", action="version", version=glc.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if argv[:1] == [name]:
            module = import_module(f"glc.cli.{name}")
            module.add_arguments(subparser)
            subparser.add_argument(
                "--plugin",
                action="append",
                default=[],
                metavar="FILE",
                help="a Python file or module that registers custom components",
            )
            subparser.set_defaults(run=module.run, argv=argv)
            return subparser.parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def format_error(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, or None if it needs a traceback."""
    torch = sys.modules.get("torch")  # it cannot have raised if it was never imported
    if isinstance(error, MemoryError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return (
            "Out of memory. In training, increase TRAIN.ACCUMULATE or set MODEL.ACT_CHECKPOINT "
            "True. Otherwise, reduce the batch size."
        )
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        if error.errno in DISK_FULL_ERRNOS:
            message += " Free some space or use another disk, and run the command again."
        return message
    return str(error) if isinstance(error, GlcError) else None


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand. `argv` excludes the program name, and defaults to the process's."""
    arguments = parse_arguments(list(sys.argv[1:] if argv is None else argv))
    logger = logging.getLogger("glc")
    logger.handlers = [_TqdmLogHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    reuse_freed_memory()
    # A background job inherits SIGINT as ignored. The trainer handles the signal during an epoch,
    # so it would be lost only between epochs.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for plugin in arguments.plugin:
            import_plugin(plugin)
        arguments.run(arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if (message := format_error(error)) is None:
            raise
        sys.exit(f"glc: {message}")
