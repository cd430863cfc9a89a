"""Global-Local Correlation (GLC): each token attends only to itself and to the global token.

The paper defines it as self-attention with a suppression matrix S (its equations 2 and 3):

    GLC(Q, K, V) = softmax((Q K^T - S) / sqrt(d)) V
    S[i, j] = 0 if j = i or j is the global token, and 1e8 otherwise

Row i of that softmax has two nonzero terms, and a softmax over two terms is a sigmoid. So this
module computes the same result in linear time, with the global token at index 0:

    a[i] = sigmoid(q[i] . (k[0] - k[i]) / sqrt(d))
    GLC(Q, K, V)[i] = v[i] + a[i] * (v[0] - v[i])
"""

import torch
from torch import Tensor

from glc.models.block import Attention, Block
from glc.models.fusions import register_fusion
from glc.models.tokens import Grid


def compute_global_attention(q: Tensor, k: Tensor) -> Tensor:
    """Return each token's attention weight on the global token, (B, heads, 1 + N, 1).

    Args:
        q: Queries (B, heads, 1 + N, d), the global token first.
        k: Keys of the same shape.
    """
    logit_difference = (q * (k[:, :, :1] - k)).sum(3, keepdim=True)
    return torch.sigmoid(logit_difference * q.shape[3] ** -0.5)


class GlobalLocalAttention(Attention):
    """Attention that interpolates between each token's own value and the global token's."""

    def apply_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return GLC(Q, K, V), the paper's equation 3, as (B, heads, 1 + N, d)."""
        return v + compute_global_attention(q, k) * (v[:, :, :1] - v)


@register_fusion("glc")
class GlobalLocalCorrelation(Block):
    """A transformer block with GLC attention, on tokens (B, 1 + N, C) with the global token first.

    It accepts the tokens of any encoder, and its cost is linear in N:

        tokens = GlobalLocalCorrelation(width=384, heads=6)(tokens)

    `width` is C, `heads` is the number of attention heads, and the other arguments are those of
    `Block`. The paper also convolves the queries, keys and values: to do so, set `q_stride` and
    `kv_stride` to (1, 1, 1), and call the block with the tokens' grid.
    """

    attention_class = GlobalLocalAttention

    def global_attention(self, tokens: Tensor, grid: Grid | None = None) -> Tensor:
        """Return each token's attention weight on the global token, (B, 1 + N, heads).

        Args:
            tokens: The block's input, (B, 1 + N, C).
            grid: The grid (T, H, W) of the local tokens. Required if either stride is set.
        """
        q, k, _ = self.attn.project_qkv(self.norm1(tokens), grid)
        return compute_global_attention(q, k)[..., 0].transpose(1, 2)
