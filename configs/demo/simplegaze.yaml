# A narrow SimpleGaze on the synthetic clips of `glc demo`.
_BASE_: ../demo.yaml
MODEL:
  MODEL_NAME: simplegaze
  ARGS:
    narrow: 8
    stride: 8
    max_flow: 16
SOLVER:
  BASE_LR: 1.0e-2
  WARMUP_EPOCHS: 0.5
  MAX_EPOCH: 4
TRAIN:
  BATCH_SIZE: 4
OUTPUT_DIR: runs/demo/simplegaze
