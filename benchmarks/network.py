"""The network: forward, its encoder against the peers', and a training step."""

from argparse import Namespace
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import glc
from benchmarks import datasets, plain
from benchmarks.harness import Workload, run_benchmark
from glc.config import Config, override_config
from glc.datasets.build import DatasetIndex
from glc.device import has_native_bfloat16, reuse_freed_memory
from glc.distributed import DistributedContext
from glc.engine.memory import configure_allocator
from glc.engine.trainer import Trainer
from glc.inference.backends import CompiledBackend
from glc.inference.loading import prepare_predictor
from glc.models import MViT, kernels
from glc.structures import Batch
from tests.golden import plain_model

STEP_FORMAT = datasets.VideoFormat((64, 48), 24, "libx264")


def make_config(size: int = 256, clip_count: int = 1) -> Config:
    sizes = ["DATA.TRAIN_CROP_SIZE", size, "DATA.TEST_CROP_SIZE", size]
    return glc.load_config("egtea/glc.yaml", [*sizes, "TRAIN.BATCH_SIZE", clip_count])


def get_gpu_batch_size() -> int:
    """Return the paper's 12 if the plain model fits in GPU memory, or else what fits in 24 GB."""
    return 12 if torch.cuda.get_device_properties(0).total_memory > 44e9 else 4


def _setup_forward(contender: str, size: int, clip_count: int, device: str) -> Workload:
    torch.set_grad_enabled(False)
    video = torch.randint(256, (clip_count, 3, 8, size, size), dtype=torch.uint8, device=device)
    name, _, mode = contender.partition(", ")
    if name == "plain":
        network = partial(plain_model.forward, plain.build_weights(make_config(size), device))
        if mode == "bfloat16":
            network = torch.autocast(device, torch.bfloat16)(network)
        return partial(network, video / 255)
    reuse_freed_memory()
    model = glc.build_model(make_config(size)).eval().to(device)
    return partial(
        CompiledBackend(model) if mode == "compiled" else prepare_predictor(model, mode or None),
        video,
    )


def _setup_matrix_products(operations: float, device: str) -> Workload:
    """Return a workload with the network's FLOP count, all in large float32 matrix products."""
    a, b = torch.randn(2, 1536, 1536, device=device)
    product = partial(kernels.run, F.linear, a, b)
    return lambda: [product().shape for _ in range(round(operations / (2 * 1536**3)))]


def _count_flops() -> float:
    """Count on the meta device, because the counter misses fused attention on a CPU."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        glc.build_model(make_config()).eval()(torch.rand(1, 3, 8, 256, 256))
    return counter.get_total_flops()


def benchmark_forward(options: Namespace) -> None:
    for size, clip_count in [(256, 1), (256, 4), (224, 1)]:
        first = (size, clip_count) == (256, 1)
        if options.device == "cuda":
            others = ["plain, bfloat16", "glc, bfloat16", *["glc, compiled"] * first]
        else:
            others = [*["glc, bfloat16"] * has_native_bfloat16(), "glc, int8"]
        names = ["plain", "glc", *others]
        setups = {
            contender: partial(_setup_forward, contender, size, clip_count, options.device)
            for contender in names
        }
        if first:
            operations = _count_flops()
            setups[f"glc's limit: {operations / 1e9:.0f} GFLOP of GEMM"] = partial(
                _setup_matrix_products, operations, options.device
            )
        run_benchmark(
            f"Forward, {clip_count} clip(s) at {size} pixels",
            setups,
            options.rounds,
            (clip_count, "clips"),
        )


def _setup_encoder(contender: str, device: str) -> Workload:
    from torchvision.models.video import mvit_v1_b

    from glc.device import reuse_freed_memory
    from tests.helpers.pytorchvideo_reference import import_pytorchvideo

    mvit_base_16x4 = import_pytorchvideo("models.hub").mvit_base_16x4
    reuse_freed_memory()
    torch.set_grad_enabled(False)
    build_glc_mvit = partial(MViT, (16, 224, 224), class_token=True, global_embed="none")
    network = {"torchvision": mvit_v1_b, "pytorchvideo": mvit_base_16x4, "glc": build_glc_mvit}[
        contender
    ]()
    return partial(network.eval().to(device), torch.rand(1, 3, 16, 224, 224, device=device))


def benchmark_encoder(options: Namespace) -> None:
    setups = {
        contender: partial(_setup_encoder, contender, options.device)
        for contender in ("torchvision", "pytorchvideo", "glc")
    }
    run_benchmark("MViT-B forward, 16 frames at 224 pixels", setups, options.rounds)


def _setup_step(contender: str, size: int, batch_size: int, device: str) -> Workload:
    cfg = make_config(size, batch_size)
    gaze = torch.rand(batch_size, 8, 2)
    if contender.startswith("plain"):
        train_step = plain.build_train_step(cfg, device, contender.endswith("bfloat16"))
        return partial(train_step, torch.rand(batch_size, 3, 8, size, size), gaze)

    # A trainer needs a dataset, although the timed step takes a random batch.
    data = datasets.prepare_dataset(STEP_FORMAT, None, 1).DATA
    overrides = {
        "DATA.DATASET": data.DATASET,
        "DATA.PATH_PREFIX": data.PATH_PREFIX,
        "DATA.SPLIT_FILE": data.SPLIT_FILE,
        "OUTPUT_DIR": f"{data.PATH_PREFIX}/unused",
        "TRAIN.CHECKPOINT_FILE_PATH": "scratch",
        "TRAIN.COMPILE": contender == "glc, compiled",
        "MODEL.ACT_CHECKPOINT": contender == "glc, ACT_CHECKPOINT",
    }
    cfg = override_config(cfg, [item for pair in overrides.items() for item in pair])
    configure_allocator(cfg)
    context = DistributedContext(torch.device(device))
    trainer = Trainer(cfg, context, DatasetIndex())
    trainer.set_training_mode(0)
    batch = Batch(
        frames=torch.randint(256, (batch_size, 8, size, size, 3), dtype=torch.uint8),
        gaze=gaze,
        gaze_type=torch.ones(batch_size, 8, dtype=torch.uint8),
        labelled=torch.ones(batch_size, 8, dtype=torch.bool),
        action=torch.zeros(batch_size),
        clip=torch.arange(batch_size),
        weight=torch.ones(batch_size),
    )
    return lambda: trainer.train_step([batch.to(context.device)], batch_size)


def benchmark_step(options: Namespace) -> None:
    datasets.prepare_dataset(STEP_FORMAT, None, 1)  # before the contenders read it in parallel
    on_gpu = options.device == "cuda"
    cases = (
        [(256, get_gpu_batch_size()), (224, get_gpu_batch_size())]
        if on_gpu
        else [(256, 2), (224, 3)]
    )
    for size, clip_count in cases:
        names = [
            "plain",
            "glc",
            "glc, ACT_CHECKPOINT",
            *["plain, bfloat16", "glc, compiled"] * on_gpu,
        ]
        setups = {
            contender: partial(_setup_step, contender, size, clip_count, options.device)
            for contender in names
        }
        run_benchmark(
            f"Training step, {clip_count} clips at {size} pixels",
            setups,
            options.rounds,
            (clip_count, "clips"),
        )
