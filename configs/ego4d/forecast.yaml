# Gaze forecasting on Ego4D, by the protocol of Lai et al., "Listen to Look into the Future".
# The input is eight frames, and the output is the heatmaps of eight later ones. Untested at scale.
_BASE_: glc.yaml
DATA:
  FORECAST: 64
TRAIN:
  BATCH_SIZE: 8
OUTPUT_DIR: runs/ego4d/forecast
