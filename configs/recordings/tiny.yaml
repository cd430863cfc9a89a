# A small model that trains quickly on a CPU, as a smoke test of your recordings. Accuracy is low.
_BASE_: glc.yaml
DATA:
  TRAIN_JITTER_SCALES: [128, 160]
  TRAIN_CROP_SIZE: 128
  TEST_CROP_SIZE: 128
MVIT:
  EMBED_DIM: 16
  STAGE_DEPTHS: [1, 1, 1, 1]
  DROPPATH_RATE: 0.0
  FUSION_DROPPATH_RATE: 0.0
MODEL:
  LOSS_FUNC: kl_label_prediction # converges faster from scratch
SOLVER:
  BASE_LR: 2.0e-3
  MAX_EPOCH: 20
TRAIN:
  BATCH_SIZE: 4
  CHECKPOINT_FILE_PATH: scratch
OUTPUT_DIR: runs/recordings/tiny
