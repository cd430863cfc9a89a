# EgoGaze. Set MODEL.ARGS.masks to a directory of hand masks, or it uses only head motion.
_BASE_: glc.yaml
MODEL:
  MODEL_NAME: egogaze
SOLVER: # for the hand segmenter
  BASE_LR: 3.0e-3
  WARMUP_EPOCHS: 0
  MAX_EPOCH: 5
OUTPUT_DIR: runs/egtea/egogaze
