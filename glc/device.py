"""Queries of the CPU, memory and GPU, and the settings of glibc's allocator."""

import ctypes
import os
import platform
import warnings
from contextlib import suppress
from itertools import product
from pathlib import Path

CGROUP_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")  # cgroup v2 and v1
# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def get_local_world_size() -> int:
    """Return the number of torchrun processes on this machine, or 1 without torchrun."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def count_usable_cores() -> int:
    """Return the number of usable CPU cores, divided among this machine's torchrun processes."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return max((core_count or 1) // get_local_world_size(), 1)


def _read_cpu_info() -> str:
    """Return /proc/cpuinfo, or "" on a system that has none."""
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


def is_amd_with_avx512() -> bool:
    """Return whether Linux reports an AMD CPU with AVX-512."""
    cpu_info = _read_cpu_info()
    return "AuthenticAMD" in cpu_info and "avx512f" in cpu_info


def has_native_bfloat16() -> bool:
    """Return whether Linux reports the CPU flag avx512_bf16, amx_bf16 or Arm's bf16."""
    return "bf16" in _read_cpu_info()


def get_free_memory() -> int:
    """Return the available RAM in bytes, divided among this machine's torchrun processes."""
    free_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        memory_info = Path("/proc/meminfo").read_text()
        free_bytes = 1024 * int(memory_info.split("MemAvailable:")[1].split()[0])
        # Containers and Slurm set their limit on this process's cgroup, or on an ancestor.
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            cgroup = Path("/sys/fs/cgroup", controller, name.lstrip("/"))
            for directory, file_name in product([cgroup, *cgroup.parents], CGROUP_LIMIT_FILES):
                with suppress(OSError, ValueError):
                    free_bytes = min(free_bytes, int((directory / file_name).read_text()))
    return free_bytes // get_local_world_size()


def diagnose_gpu() -> str | None:
    """Return PyTorch's error if this machine has an NVIDIA GPU that it cannot use, or else None."""
    import torch  # slow to import, and `glc --help` imports this module

    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with warnings.catch_warnings(action="ignore"):
        if not (torch.cuda.is_available() or torch.cuda.device_count() or _list_nvidia_devices()):
            return None
        index = int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
        try:  # a GPU that is too old for this build is "available", but fails to run a kernel
            torch.ones(1, device=f"cuda:{index}").add(1).item()
        except (RuntimeError, AssertionError) as error:
            return str(error).strip().splitlines()[0]
    return None


def _list_nvidia_devices() -> list[Path]:
    return list(Path("/dev").glob("nvidia[0-9]*"))


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks of up to 1 GiB for reuse, as PyTorch's CUDA allocator does.

    This affects the whole process, so only entry points call it.
    """
    _configure_allocator(mmap_threshold_bytes=1 << 30, trim_threshold_bytes=-1)


def return_freed_memory() -> None:
    """Make glibc return large freed blocks to the system. Keeping them adds 50% to peak memory."""
    _configure_allocator(mmap_threshold_bytes=16 << 20, trim_threshold_bytes=64 << 20)


def _configure_allocator(mmap_threshold_bytes: int, trim_threshold_bytes: int) -> None:
    """Set glibc's thresholds and enable huge pages, unless GLC_TUNE_ALLOCATOR is 0."""
    if os.environ.get("GLC_TUNE_ALLOCATOR") == "0" or platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch reads it at its first allocation
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, mmap_threshold_bytes)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, trim_threshold_bytes)
