"""python -m benchmarks [PART ...] [--device cuda] [--footage VIDEO] [--rounds N]"""

import argparse
import re
from pathlib import Path

import torch

from benchmarks import commands, data, growth, live, network, operations
from glc.device import count_usable_cores

PARTS = {
    "forward": network.benchmark_forward,
    "step": network.benchmark_step,
    "operations": operations.report_operation_counts,
    "live": live.benchmark_live,
    "cached": live.benchmark_feature_cache,
    "growth": growth.benchmark_growth,
    "loading": data.benchmark_loading,
    "scoring": data.benchmark_scoring,
    "encoder": network.benchmark_encoder,
    "predict": commands.benchmark_predict,
    "epoch": commands.benchmark_epoch,
}


def _get_processor_name() -> str:
    cpu_info = dict(
        re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    )
    return f"{cpu_info.get('model name')} (family {cpu_info.get('cpu family')})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--footage", type=Path, help="a real video to re-encode for the data rows")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"unknown part: {', '.join(unknown)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    hardware = (
        torch.cuda.get_device_name()
        if options.device == "cuda"
        else f"{_get_processor_name()}, {torch.backends.cpu.get_cpu_capability()}"
    )
    print(f"torch {torch.__version__}, {hardware}, {count_usable_cores()} cores")
    for part in options.parts or PARTS:
        PARTS[part](options)
