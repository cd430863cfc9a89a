# GLC Live on EGTEA Gaze+, with the paper's windows and crop. Untested at scale: nobody has run this
# recipe on the full dataset.
DATA:
  DATASET: egtea
  NUM_FRAMES: 8
  SAMPLING_RATE: 8
  TARGET_FPS: 24
  TRAIN_JITTER_SCALES: [224, 280]
  TRAIN_CROP_SIZE: 224
  TEST_CROP_SIZE: 224
  VAL_FRACTION: 0.05
MODEL:
  MODEL_NAME: glc_live
  LOSS_FUNC: kl_label_prediction
BACKBONE:
  NAME: vit_small_patch14_dinov2.lvd142m
  TUNING: lora
LIVE:
  WIDTH: 256
  HEADS: 8
  DISTILLATION: 1.0
SOLVER:
  BASE_LR: 1.0e-3
  LR_FACTORS: {backbone: 0.2}
  WARMUP_EPOCHS: 1
  MAX_EPOCH: 15
TRAIN:
  BATCH_SIZE: 16
OUTPUT_DIR: runs/egtea/live
