"""Loading and scoring."""

import os
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import count

import cv2
import numpy as np
import torch
from torch import Tensor

import glc
from benchmarks import datasets, plain
from benchmarks.harness import Workload, run_benchmark
from glc import metrics
from glc.config import Config
from glc.device import reuse_freed_memory
from tests.helpers.pytorchvideo_reference import import_pytorchvideo

CLIP_COUNT = 6  # in the dataset, and in a round


def _setup_loader(contender: str, cfg: Config) -> Workload:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # FFmpeg would take every core
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    reuse_freed_memory()  # as in a loader forked from a training process
    dataset, rng, epochs = glc.build_dataset(cfg, "train"), np.random.default_rng(0), count()

    def peer(index: int) -> Tensor:
        encoded_video = import_pytorchvideo("data.encoded_video")
        clip = dataset.clips[index]
        start = (clip.start + rng.integers(len(clip) - 63)) / clip.fps
        video = encoded_video.EncodedVideo.from_path(str(clip.video), decode_audio=False)
        frames = video.get_clip(start, start + 64 / clip.fps)["video"][:, ::9]
        video.close()
        return plain.resize_and_crop((frames / 255 - 0.45) / 0.225, rng)

    read = {
        "plain": lambda index: plain.load_sample(dataset.clips[index], rng),
        "peer": peer,
        "glc": lambda index: dataset[next(epochs), index],
    }[contender]
    return lambda: [read(int(index)) for index in rng.permutation(len(dataset))[:CLIP_COUNT]]


def benchmark_loading(options: Namespace) -> None:
    for name, video_format in datasets.FORMATS.items():
        cfg = datasets.prepare_dataset(video_format, options.footage, CLIP_COUNT)
        setups = {
            "plain": partial(_setup_loader, "plain", cfg),
            "pytorchvideo": partial(_setup_loader, "peer", cfg),
            "glc": partial(_setup_loader, "glc", cfg),
            "glc, packed": partial(
                _setup_loader,
                "glc",
                datasets.prepare_dataset(video_format, options.footage, CLIP_COUNT, True),
            ),
        }
        if video_format.size[0] == 640:
            large = datasets.prepare_dataset(video_format, options.footage, 10 * CLIP_COUNT, True)
            setups["glc, packed, 10x as many"] = partial(_setup_loader, "glc", large)
        run_benchmark(
            f"{CLIP_COUNT} training samples on one core, {name}",
            setups,
            options.rounds,
            (CLIP_COUNT, "samples"),
        )


def _setup_scorer(contender: str, frames: int, device: str) -> Workload:
    reuse_freed_memory()
    maps = torch.randn(10, 8, 4096, device=device).log_softmax(2).unflatten(2, (64, 64))
    gaze, scored = torch.rand(10, 8, 2, device=device), torch.ones(10, 8, device=device).bool()

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        return ((maps, gaze) for _ in range(frames // 80))

    if contender == "plain":
        return lambda: plain.score_batches((m.cpu(), g.cpu()) for m, g in batches())
    return lambda: metrics.reduce_clip_sums(
        torch.cat([metrics.compute_clip_sums(*b, scored) for b in batches()]).cpu().numpy()
    )


def benchmark_scoring(options: Namespace) -> None:
    for frames in (4000, 12000):
        setups = {
            contender: partial(_setup_scorer, contender, frames, options.device)
            for contender in ("plain", "glc")
        }
        run_benchmark(f"Scoring {frames} frames", setups, options.rounds, (frames, "frames"))
