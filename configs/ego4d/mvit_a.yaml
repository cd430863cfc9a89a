# Table 1, MViT + (a): a global token from max-pooling the frames.
_BASE_: glc.yaml
MVIT:
  GLOBAL_EMBED: max_input
  FUSION: none
OUTPUT_DIR: runs/ego4d/mvit_a
