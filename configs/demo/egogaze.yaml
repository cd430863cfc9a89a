# EgoGaze on synthetic clips. `glc table 2 --demo --run` generates the data.
_BASE_: ../demo.yaml
MODEL:
  MODEL_NAME: egogaze
  ARGS:
    masks: runs/demo/data/masks
SOLVER:
  WARMUP_EPOCHS: 0
  MAX_EPOCH: 8
OUTPUT_DIR: runs/demo/egogaze
