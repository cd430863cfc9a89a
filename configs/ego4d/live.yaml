# GLC Live on Ego4D. Untested at scale: nobody has run this recipe on the full dataset.
_BASE_: ../egtea/live.yaml
DATA:
  DATASET: ego4d
  TARGET_FPS: 30
SOLVER:
  MAX_EPOCH: 10
OUTPUT_DIR: runs/ego4d/live
