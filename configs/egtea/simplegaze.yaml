# SimpleGaze: two S3D streams and a sigmoid for each cell. See docs/baselines.md.
_BASE_: glc.yaml
DATA:
  TRAIN_CROP_SIZE: 224
MODEL:
  MODEL_NAME: simplegaze
SOLVER:
  OPTIMIZING_METHOD: sgd
  NESTEROV: false
  BASE_LR: 0.032
  LR_POLICY: steps
  STEPS: [40]
  WARMUP_EPOCHS: 0
  MAX_EPOCH: 60
  WEIGHT_DECAY: 4.0e-5
TRAIN:
  BATCH_SIZE: 40
  ACCUMULATE: 4 # micro-batches of ten clips
OUTPUT_DIR: runs/egtea/simplegaze
