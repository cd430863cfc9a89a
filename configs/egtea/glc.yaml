# The paper's model and recipe on EGTEA Gaze+. Set DATA.PATH_PREFIX to the dataset root.
# glc/config/schema.py lists every key.
DATA:
  DATASET: egtea
  NUM_FRAMES: 8
  SAMPLING_RATE: 8
  TARGET_FPS: 24
  TRAIN_JITTER_SCALES: [256, 320]
  TRAIN_CROP_SIZE: 256
  TEST_CROP_SIZE: 256
MODEL:
  MODEL_NAME: glc
MVIT:
  GLOBAL_EMBED: conv_tokens
  FUSION: glc
SOLVER:
  BASE_LR: 1.0e-4
  WARMUP_EPOCHS: 5
  MAX_EPOCH: 25
  WEIGHT_DECAY: 0.05
TRAIN:
  BATCH_SIZE: 12
  CHECKPOINT_FILE_PATH: pretrained # Kinetics-400, from torchvision
OUTPUT_DIR: runs/egtea/glc
