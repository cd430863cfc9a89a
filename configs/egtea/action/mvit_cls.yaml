# Table 4: MViT, classifying a class token.
_BASE_: mvit_pool.yaml
MVIT:
  CLS_EMBED_ON: true
OUTPUT_DIR: runs/egtea/action/mvit_cls
