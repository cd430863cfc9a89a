# GLC Live on your own recordings: a frozen DINOv2 backbone with a small causal head.
# An epoch samples one window per clip, so the step count is proportional to the video duration.
DATA:
  DATASET: recordings
  FRAMING: whole
  NUM_FRAMES: 8
  SAMPLING_RATE: 3 # a window spans one second
  TARGET_FPS: 24
  TRAIN_JITTER_SCALES: [224, 256]
  TRAIN_CROP_SIZE: 224
  TEST_CROP_SIZE: 224
  VAL_FRACTION: 0.15 # validation selects the best epoch
  VAL_LEAST_CLIPS: 40 # a few minutes of video; smaller datasets have no validation set
MODEL:
  MODEL_NAME: glc_live
  LOSS_FUNC: kl_label_prediction
BACKBONE:
  NAME: vit_small_patch14_dinov2.lvd142m
  TUNING: frozen
LIVE:
  DROPOUT_RATE: 0.4
SOLVER:
  # A low learning rate for all but the last layer limits overfitting on a small dataset.
  BASE_LR: 2.0e-4
  LR_FACTORS: {classifier: 6}
  WARMUP_START_LR: 2.0e-5
  WARMUP_EPOCHS: 1
  MAX_EPOCH: 20
TRAIN:
  BATCH_SIZE: 8
OUTPUT_DIR: runs/recordings/live
