# What `glc demo` trains: a small GLC on synthetic clips.
_BASE_: recordings/tiny.yaml
DATA:
  PATH_PREFIX: runs/demo/data
  NUM_FRAMES: 4
  SAMPLING_RATE: 2
  TRAIN_JITTER_SCALES: [64, 72]
  TRAIN_CROP_SIZE: 64
  TEST_CROP_SIZE: 64
MVIT:
  EMBED_DIM: 24
  STAGE_DEPTHS: [1, 1, 1]
  KV_STRIDE: 4
  MLP_RATIO: 2
  DECODER_HEADS: [4, 2, 2]
SOLVER:
  BASE_LR: 3.0e-3
  WARMUP_EPOCHS: 2
  MAX_EPOCH: 15
TRAIN:
  BATCH_SIZE: 8
TEST:
  BATCH_SIZE: 8
OUTPUT_DIR: runs/demo/glc
