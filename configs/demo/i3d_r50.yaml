# A narrow, shallow I3D on the demo's synthetic clips.
_BASE_: ../demo.yaml
DATA:
  NUM_FRAMES: 8
  SAMPLING_RATE: 1
MODEL:
  MODEL_NAME: i3d_r50
  ARGS: {width: 8, max_blocks: 1}
SOLVER:
  BASE_LR: 1.0e-2
  WARMUP_EPOCHS: 1
  MAX_EPOCH: 8
BN:
  NUM_BATCHES_PRECISE: 10
OUTPUT_DIR: runs/demo/i3d_r50
