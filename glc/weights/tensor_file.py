"""Reads and writes tensor files. Reading never executes code from the file.

This package writes safetensors files with a checksummed JSON header (docs/formats.md). It also
reads plain safetensors files and `torch.save` files.
"""

import argparse
import json
import os
import pickle
import re
import zlib
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.torch_version import TorchVersion

from glc.errors import GlcError
from glc.fileio import atomic_write

WEIGHTS_VERSION = 3
# The keys under which training frameworks commonly store the state dict in a `torch.save` file.
STATE_DICT_KEYS = ("model_state", "state_dict", "model_state_dict", "model")
# Pure paths cannot access the file system, and can be created on any operating system.
PATH_CLASSES = {
    "PosixPath": PurePosixPath,
    "PurePosixPath": PurePosixPath,
    "WindowsPath": PureWindowsPath,
    "PureWindowsPath": PureWindowsPath,
}
Tensors = dict[str, Tensor]


class CorruptFileError(GlcError):
    """A weights file is truncated, modified, or not a weights file at all."""


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the tensors' keys and bytes, in key order, as 8 hex digits."""
    crc = 0
    for key in sorted(tensors):
        flat = tensors[key].detach().cpu().contiguous().as_strided([tensors[key].numel()], [1])
        crc = zlib.crc32(flat.view(torch.uint8).numpy().data, zlib.crc32(key.encode(), crc))
    return f"{crc:08x}"


def _hash_header(header: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(header).encode()):08x}"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The output file.
        tensors: Tensors on any device, which may share memory.
        header: JSON-serializable fields, stored with the format version and the checksums.
    """
    # safetensors requires contiguous CPU tensors that share no memory.
    copies = {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in tensors.items()
    }
    header = {"version": WEIGHTS_VERSION, "checksum": hash_tensors(copies), **header}
    metadata = {"glc": json.dumps({**header, "header_checksum": _hash_header(header)})}
    with atomic_write(path) as temporary_path:
        # safetensors creates its file with mode 0600, so record the mode that the umask gives.
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        try:
            safetensors.torch.save_file(copies, temporary_path, metadata)
        except SafetensorError as error:
            # It exposes the errno, such as ENOSPC for a full disk, only in its message.
            if match := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(match[1]), os.strerror(int(match[1]))) from None
            raise
        temporary_path.chmod(mode)


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """Return a file's tensors, on the CPU, and its metadata. The content determines the format.

    The metadata has this package's header under "glc", or PySlowFast's config under "cfg".
    """
    if not path.is_file():
        raise GlcError(f"Cannot load weights from {path}: no such file.")
    with path.open("rb") as file:
        prefix = file.read(512)
    # A safetensors file starts with the 8-byte length of its JSON header.
    if prefix[8:9] == b"{" and int.from_bytes(prefix[:8], "little") < 1 << 32:
        return _read_safetensors(path)
    if prefix.startswith((b"PK", b"\x80")):  # a ZIP archive or a pickle
        return _read_torch(path)
    if prefix.lstrip().startswith(b"<"):
        cause = "it is a web page, so the download probably saved a sign-in or error page"
    elif prefix.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer. Run `git lfs pull`"
    else:
        cause = "it is neither a safetensors nor a PyTorch file" if prefix else "it is empty"
    raise CorruptFileError(f"{path} is not a checkpoint: {cause}.")


def _read_safetensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            header = dict(json.loads((file.metadata() or {}).get("glc", "{}")))
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        is_newer_format = header.get("version", 0) > WEIGHTS_VERSION
    except (SafetensorError, ValueError, TypeError) as error:
        raise CorruptFileError(f"{path} is corrupt or truncated: {error}.") from None
    if is_newer_format:
        raise GlcError(
            f"{path} has format version {header['version']}, but this release reads up to "
            f"{WEIGHTS_VERSION}. Install a newer glc."
        )
    if header and header.pop("header_checksum", None) != _hash_header(header):
        raise CorruptFileError(f"{path} is corrupt: its header does not match its checksum.")
    if header and header.get("checksum") != hash_tensors(tensors):
        raise CorruptFileError(f"{path} is corrupt: its tensors do not match their checksum.")
    return tensors, {"glc": header} if header else {}


def _list_safe_globals() -> list[Any]:
    """Return the passive data types that training scripts commonly store beside a state dict."""
    build_scalar = np.float64(0).__reduce__()[0]
    build_array = np.zeros(0).__reduce__()[0]
    dtype_classes = {type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}
    return [
        argparse.Namespace,
        SimpleNamespace,
        TorchVersion,
        date,
        datetime,
        timedelta,
        *(
            (path_class, f"{module}.{name}")
            for name, path_class in PATH_CLASSES.items()
            for module in ("pathlib", "pathlib._local")  # Python 3.13 pickles the second
        ),
        np.dtype,
        np.ndarray,
        *dtype_classes,
        build_scalar,
        build_array,
        (build_scalar, "numpy.core.multiarray.scalar"),  # as NumPy 1 pickles them
        (build_array, "numpy.core.multiarray._reconstruct"),
    ]


def _read_torch(path: Path) -> tuple[Tensors, dict[str, Any]]:
    try:
        with torch.serialization.safe_globals(_list_safe_globals()):
            content = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = "it is corrupt, or contains pickled Python objects, which could execute code"
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"it contains a pickled {match[1]}, and unpickling could execute code"
        elif "zipfile format" in str(error):
            cause = "it is a plain pickle, as PyTorch wrote before 1.6, which could execute code"
        raise CorruptFileError(
            f"{path} is not a checkpoint that can be loaded safely: {cause}. If you trust it, load "
            "it yourself and save only its state dict."
        ) from None
    except Exception:  # a corrupt pickle can raise any exception
        raise CorruptFileError(f"{path} is corrupt or truncated.") from None
    content = content if isinstance(content, dict) else {}
    state_dict = next(
        (content[key] for key in STATE_DICT_KEYS if isinstance(content.get(key), dict)), content
    )
    tensors = {str(key): value for key, value in state_dict.items() if isinstance(value, Tensor)}
    if not tensors:
        raise CorruptFileError(
            f"{path} is not a checkpoint: it has no tensors at the top level or under any of the "
            f"keys {', '.join(STATE_DICT_KEYS)}."
        )
    return tensors, {"cfg": content.get("cfg")}
