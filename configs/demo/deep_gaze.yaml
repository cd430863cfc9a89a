# A narrow Deep Gaze on the synthetic clips of `glc demo`.
_BASE_: simplegaze.yaml
MODEL:
  MODEL_NAME: deep_gaze
OUTPUT_DIR: runs/demo/deep_gaze
