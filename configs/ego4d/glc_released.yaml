# For testing the authors' MViT_Ego4D_ckpt.pyth, which was trained on the previous frame's gaze.
_BASE_: glc.yaml
DATA:
  LABEL_LAG: 1
OUTPUT_DIR: runs/ego4d/glc_released
