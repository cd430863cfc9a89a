"""Learning rate schedules and parameter groups."""

import pytest
import torch

import glc
from glc.engine.optimizer import build_optimizer, get_learning_rate, set_learning_rate
from tests.helpers.common import make_tiny_config


@pytest.mark.parametrize(
    ("dataset", "rates"),
    [
        ("egtea", {0: 1e-6, 2.5: 5.05e-5, 5: 1e-4, 10: 8.55018e-5, 15: 5.05e-5, 25: 1e-6}),
        ("ego4d", {2.5: 5.05e-5, 5: 1e-4, 10: 5.05e-5, 15: 1e-6}),
    ],
)
def test_get_learning_rate_follows_the_paper(dataset, rates):
    solver = glc.load_config(f"{dataset}/glc.yaml").SOLVER
    assert {epoch: get_learning_rate(solver, epoch) for epoch in rates} == pytest.approx(rates)


def test_get_learning_rate_divides_by_ten_at_steps():
    overrides = ["SOLVER.LR_POLICY", "steps", "SOLVER.STEPS", "[6,8]"]
    solver = glc.load_config("egtea/glc.yaml", overrides).SOLVER
    assert [get_learning_rate(solver, e) for e in (5.9, 6, 8)] == pytest.approx([1e-4, 1e-5, 1e-6])


def test_build_optimizer_exempts_1d_parameters_from_weight_decay():
    cfg = make_tiny_config("", "unused", "SOLVER.BASE_LR", 0.1)
    model = glc.build_model(cfg)
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    optimizer = build_optimizer(model, cfg.SOLVER)
    set_learning_rate(optimizer, 0.1)
    optimizer.step()
    for parameter in model.parameters():
        expected = 1 if parameter.ndim == 1 else 1 - 0.1 * 0.05
        torch.testing.assert_close(parameter, torch.full_like(parameter, expected))


def test_build_optimizer_applies_lr_factors_and_layer_decay():
    overrides = ["SOLVER.LR_FACTORS", "{backbone: 0.1, classifier: 3}", "SOLVER.LAYER_DECAY", 0.5]
    cfg = make_tiny_config(
        "", "x", *overrides, "SOLVER.OPTIMIZING_METHOD", "sgd", "SOLVER.MOMENTUM", 0
    )
    cfg.SOLVER.CLIP_GRAD_L2NORM = 0
    model = glc.build_model(cfg)
    for parameter in model.parameters():
        parameter.data.zero_()
        parameter.grad = torch.ones_like(parameter)
    optimizer = build_optimizer(model, cfg.SOLVER)
    set_learning_rate(optimizer, get_learning_rate(cfg.SOLVER, 1.0))
    optimizer.step()
    for name, factor in {
        "encoder.backbone.pos_embed_spatial": 0.1 / 8,
        "encoder.backbone.blocks.0.fc1.bias": 0.1 / 4,
        "encoder.backbone.blocks.1.attn.qkv.weight": 0.1 / 2,
        "encoder.backbone.global_embed.linear.weight": 0.1,
        "encoder.fusion.fc2.weight": 1,
        "decoder.classifier.weight": 3,
    }.items():
        moved = -model.get_parameter(name).mean().item()
        assert moved == pytest.approx(factor * get_learning_rate(cfg.SOLVER, 1.0)), name
