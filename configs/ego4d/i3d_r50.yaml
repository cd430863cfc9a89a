# Table 3: I3D-R50 on Ego4D.
_BASE_: ../egtea/i3d_r50.yaml
DATA:
  DATASET: ego4d
  TARGET_FPS: 30
SOLVER:
  MAX_EPOCH: 15
OUTPUT_DIR: runs/ego4d/i3d_r50
