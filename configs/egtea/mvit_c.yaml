# Table 1, MViT + (c): a global token from convolutions on the frames.
_BASE_: glc.yaml
MVIT:
  GLOBAL_EMBED: conv_input
  FUSION: none
OUTPUT_DIR: runs/egtea/mvit_c
