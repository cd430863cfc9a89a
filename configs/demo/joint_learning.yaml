# A narrow Joint Learning on the same clips as Gaze MLE.
_BASE_: gaze_mle.yaml
MODEL:
  MODEL_NAME: joint_learning
  DROPOUT_RATE: 0
SOLVER:
  MAX_EPOCH: 2
OUTPUT_DIR: runs/demo/joint_learning
