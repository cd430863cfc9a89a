"""The methods that the paper compares with, one module each, behind the `GazeModel` interface.

A model's keyword-only arguments are its MODEL.ARGS keys, and its module and buffer attributes are
tensor names. Renaming either breaks stored configs and weights.
"""

from glc.errors import GlcError


def check_model_arg(name: str, value: object, is_valid: bool, expected: str) -> None:
    """Raise a GlcError that names MODEL.ARGS.`name` and what is `expected`, unless `is_valid`."""
    if not is_valid:
        raise GlcError(f"MODEL.ARGS.{name} must be {expected}, not {value!r}.")
