"""Times contenders in turn, each in its own process, with its own allocator and peak memory."""

import multiprocessing
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import torch

MIN_ROUND_SECONDS = 0.5  # a shorter workload is repeated, so that wake-up latency is negligible
Workload = Callable[[], object]
Setup = Callable[[], Workload]


def _get_peak_memory_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def _run_contender(pipe: Connection, name: str, setup: Setup, rewarm_gpu: bool) -> None:
    warnings.simplefilter("ignore")
    if not name.startswith("glc"):  # the others run as they would without this package
        os.environ["GLC_TUNE_ALLOCATOR"] = "0"
        os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    workload = setup()
    pipe.send("ready")
    while pipe.recv():
        if rewarm_gpu and torch.cuda.is_initialized():
            workload()  # reallocates its GPU memory, outside the timed region
            torch.cuda.synchronize()
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < MIN_ROUND_SECONDS:
            workload()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            calls += 1
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # so that the contenders need not fit on the GPU all at once
        pipe.send((elapsed / calls, _get_peak_memory_gb()))


def run_benchmark(
    title: str, setups: Mapping[str, Setup], rounds: int, per: tuple[float, str] | None = None,
    warm_up: int = 1, memory: bool = True,
) -> dict[str, float]:  # fmt: skip
    """Print a table against the first contender, and return the median seconds of each.

    `per` is the count and unit of one round's work, for a throughput column.
    """
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, setup in setups.items():
        pipes[name], child_pipe = context.Pipe()
        processes.append(
            context.Process(target=_run_contender, args=(child_pipe, name, setup, warm_up > 0))
        )
        processes[-1].start()
        child_pipe.close()
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in setups}
    try:
        for pipe in pipes.values():  # nothing is timed while another is still setting up
            pipe.recv()
        for _ in range(warm_up + rounds):
            for name, pipe in pipes.items():
                pipe.send(True)
                results[name].append(pipe.recv())
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(False)
            process.join()
    finally:
        for process in processes:
            process.terminate()

    medians = {n: statistics.median(s for s, _ in rows[warm_up:]) for n, rows in results.items()}
    base, rate = next(iter(setups)), f"{per[1]}/s" if per else ""
    print(
        f"\n{title}\n{'':32}{'median s':>10}{'speed':>9}{rate:>11}" + "  peak GB  memory" * memory
    )
    for name, seconds in medians.items():
        peak, base_peak = results[name][-1][1], results[base][-1][1]
        line = f"  {name:30}{seconds:10.3f}{medians[base] / seconds:8.2f}x"
        line += f"{per[0] / seconds:11.1f}" if per else " " * 11
        print(line + f"{peak:9.2f}{peak / base_peak:7.2f}x" * memory, flush=True)
    return medians
