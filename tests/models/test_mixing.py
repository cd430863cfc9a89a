"""Mixup and CutMix masks."""

import pytest
import torch
from scipy import stats

from glc.models.action import sample_mixing_mask


def test_mixing_mask_draws_mixup_and_cutmix_equally():
    torch.manual_seed(0)
    masks = [sample_mixing_mask((24, 32), 1, "cpu") for _ in range(1000)]
    boxes = [mask.bool() for mask in masks if ((mask == 0) | (mask == 1)).all()]
    fractions = [mask[0, 0].item() for mask in masks if 0 < mask.min() == mask.max() < 1]
    assert len(boxes) + len(fractions) == 1000 and 450 < len(boxes) < 550
    assert stats.kstest(fractions, stats.beta(0.8, 0.8).cdf).pvalue > 0.01
    assert all((box == box.any(1)[:, None] & box.any(0)).all() for box in boxes)
    # A side s, cut by the edges, keeps s - s^2 / 4 on average; s^2 is uniform.
    area = torch.stack(boxes).float().mean()
    assert area == pytest.approx(1 / 2 - 1 / 5 + 1 / 48, abs=0.025)
    assert not any(sample_mixing_mask((4, 4), 0, "cpu").any() for _ in range(20))
