# Table 1, MViT + (b): a global token from max-pooling the local tokens.
_BASE_: glc.yaml
MVIT:
  GLOBAL_EMBED: max_tokens
  FUSION: none
OUTPUT_DIR: runs/egtea/mvit_b
