# Table 4: MViT + global token, classifying the mean of the local tokens.
_BASE_: glc_pool.yaml
MVIT:
  FUSION: none
OUTPUT_DIR: runs/egtea/action/global_pool
