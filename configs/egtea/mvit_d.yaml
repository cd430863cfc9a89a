# Table 1, MViT + (d): a global token from convolutions on the local tokens.
_BASE_: glc.yaml
MVIT:
  GLOBAL_EMBED: conv_tokens
  FUSION: none
OUTPUT_DIR: runs/egtea/mvit_d
