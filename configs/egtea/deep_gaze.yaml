# Deep Gaze: the two-stream network with a softmax and a KL loss.
_BASE_: simplegaze.yaml
MODEL:
  MODEL_NAME: deep_gaze
OUTPUT_DIR: runs/egtea/deep_gaze
