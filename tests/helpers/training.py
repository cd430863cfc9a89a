"""Builds trainers and batches for tests that call `Trainer.train_step` directly."""

import torch
from torch.utils.data import default_collate

import glc
from glc.datasets.build import DatasetIndex
from glc.distributed import DistributedContext
from glc.engine.trainer import Trainer


def build_trainer(cfg, device="cpu"):
    trainer = Trainer(cfg, DistributedContext(torch.device(device)), DatasetIndex())
    trainer.set_training_mode(0)
    return trainer


def load_batch(cfg, batch_size=3):
    dataset = glc.build_dataset(cfg, "train")
    return default_collate([dataset[0, index] for index in range(batch_size)])
