# The full model on your own recordings. To fine-tune, set trained weights as
# TRAIN.CHECKPOINT_FILE_PATH.
_BASE_: ../egtea/glc.yaml
DATA:
  DATASET: recordings
  FRAMING: whole
SOLVER:
  WARMUP_EPOCHS: 1
  MAX_EPOCH: 10
OUTPUT_DIR: runs/recordings/glc
