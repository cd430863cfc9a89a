# GLC Live on Ego-Exo4D. Untested at scale: nobody has run this recipe on the full dataset.
_BASE_: ../egtea/live.yaml
DATA:
  DATASET: egoexo4d
  TARGET_FPS: 30
SOLVER:
  MAX_EPOCH: 10
OUTPUT_DIR: runs/egoexo4d/live
