# Table 4: MViT + global token + GLC, classifying a class token.
_BASE_: glc_pool.yaml
MVIT:
  CLS_EMBED_ON: true
OUTPUT_DIR: runs/egtea/action/glc_cls
