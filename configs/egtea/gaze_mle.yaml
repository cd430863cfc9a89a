# Gaze MLE: SimpleGaze, trained jointly with actions.
_BASE_: simplegaze.yaml
MODEL:
  MODEL_NAME: gaze_mle
  DROPOUT_RATE: 0.5
OUTPUT_DIR: runs/egtea/gaze_mle
