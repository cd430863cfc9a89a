# Table 1, MViT: the encoder and decoder alone.
_BASE_: glc.yaml
MVIT:
  GLOBAL_EMBED: none
  FUSION: none
OUTPUT_DIR: runs/egtea/mvit
