# Joint Learning: Deep Gaze, trained jointly with actions through sampled attention.
_BASE_: simplegaze.yaml
MODEL:
  MODEL_NAME: joint_learning
  DROPOUT_RATE: 0
OUTPUT_DIR: runs/egtea/joint_learning
