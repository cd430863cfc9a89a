"""The transformer blocks, including GLC, against the plain model and their definitions."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given

from glc.models import Block, GlobalLocalCorrelation
from glc.models.convert import to_slowfast_key
from glc.models.tokens import SPATIAL_STRIDE, TEMPORAL_STRIDE, UNIT_STRIDE, interpolate_volume
from tests.golden import plain_model
from tests.models.gradients import GRIDS, compute_output_and_gradients, randomize_parameters


@given(GRIDS, GRIDS)
def test_interpolate_volume_matches_trilinear(source_grid, target_grid):
    volume = torch.randn(2, 3, *source_grid).double()
    expected = F.interpolate(volume, target_grid, mode="trilinear")
    torch.testing.assert_close(interpolate_volume(volume, target_grid), expected)


@pytest.mark.parametrize(
    ("name", "width", "out_width", "heads", "q_stride", "kv_stride"),
    [
        ("blocks.0", 8, 16, 1, None, 4),
        ("blocks.1", 8, 8, 2, SPATIAL_STRIDE, 2),
        ("global_fuse", 8, 8, 2, UNIT_STRIDE, 1),
        ("decode_block1", 48, 24, 2, SPATIAL_STRIDE, 4),
        ("decode_block4", 48, 24, 2, TEMPORAL_STRIDE, 8),
    ],
)
def test_block_matches_plain_model(name, width, out_width, heads, q_stride, kv_stride):
    """The plain model's GLC block uses the N x N suppression matrix of the paper's equation 2."""
    block_class = GlobalLocalCorrelation if name == "global_fuse" else Block
    block = block_class(
        width,
        heads,
        out_width=out_width,
        q_stride=q_stride,
        kv_stride=(1, kv_stride, kv_stride),
        upsample=name.startswith("decode"),
    )
    randomize_parameters(block)
    weights = {
        to_slowfast_key(f"{name}.{key}"): parameter for key, parameter in block.named_parameters()
    }
    grid = (2, 6, 10)
    x = torch.randn(3, 1 + 2 * 6 * 10, width).double().requires_grad_()

    def run_plain_block(x):
        tokens, out_grid, _ = plain_model.apply_block(
            weights, name, x, grid, heads, q_stride, kv_stride
        )
        assert out_grid == block.get_output_grid(grid)
        return tokens

    torch.testing.assert_close(
        compute_output_and_gradients(lambda x: block(x, grid), x, block.parameters()),
        compute_output_and_gradients(run_plain_block, x, block.parameters()),
    )


def test_glc_output_depends_only_on_own_token_and_global_token():
    block = randomize_parameters(GlobalLocalCorrelation(12, 3))
    tokens = torch.randn(1, 6, 12).double()
    jacobian = torch.autograd.functional.jacobian(block, tokens)[0, :, :, 0]
    expected = torch.eye(6).bool()
    expected[:, 0] = True
    assert torch.equal(jacobian.abs().sum((1, 3)) > 0, expected)
    assert block.global_attention(tokens).shape == (1, 6, 3)


def test_stochastic_depth_drops_whole_samples_at_given_rate():
    block = randomize_parameters(Block(4, 1, drop_path=0.5)).train()
    x = torch.randn(2000, 5, 4).double()
    is_unchanged = (block(x) == x).all(2).all(1)  # both residual branches were dropped
    assert is_unchanged.float().mean() == pytest.approx(0.25, abs=0.03)
