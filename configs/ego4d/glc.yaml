# The paper's model and recipe on Ego4D. Set DATA.PATH_PREFIX to the dataset root.
_BASE_: ../egtea/glc.yaml
DATA:
  DATASET: ego4d
  TARGET_FPS: 30
SOLVER:
  MAX_EPOCH: 15
OUTPUT_DIR: runs/ego4d/glc
