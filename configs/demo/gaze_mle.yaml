# A narrow Gaze MLE on synthetic action clips. `glc table 2 --demo --run` generates the data.
_BASE_: simplegaze.yaml
DATA:
  DATASET: egtea
  PATH_PREFIX: runs/demo/action_data
MODEL:
  MODEL_NAME: gaze_mle
  NUM_CLASSES: 10
  ARGS:
    action_weight: 0.05 # in a short run, the action loss is mostly noise
SOLVER:
  MAX_EPOCH: 6
OUTPUT_DIR: runs/demo/gaze_mle
