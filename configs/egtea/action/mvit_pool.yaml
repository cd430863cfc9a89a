# Table 4: MViT, classifying the mean of the local tokens.
_BASE_: global_pool.yaml
MVIT:
  GLOBAL_EMBED: none
OUTPUT_DIR: runs/egtea/action/mvit_pool
