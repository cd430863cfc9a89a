# Table 4: MViT + global token, classifying a class token.
_BASE_: global_pool.yaml
MVIT:
  CLS_EMBED_ON: true
OUTPUT_DIR: runs/egtea/action/global_cls
