# Table 1, MViT + (d) + SA: ordinary self-attention instead of GLC.
_BASE_: glc.yaml
MVIT:
  GLOBAL_EMBED: conv_tokens
  FUSION: self_attention
OUTPUT_DIR: runs/egtea/mvit_d_sa
