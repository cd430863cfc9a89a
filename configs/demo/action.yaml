# What `glc demo --task action` trains: a small GLC on synthetic action clips.
_BASE_: ../demo.yaml
TASK: action
DATA:
  DATASET: egtea
  PATH_PREFIX: runs/demo/action_data
  NUM_FRAMES: 2
  SAMPLING_RATE: 4
  TRAIN_JITTER_SCALES: [48, 48]
  TRAIN_CROP_SIZE: 48
  TEST_CROP_SIZE: 48
AUG: # full augmentation would change the color that defines the class, or crop out the object
  NUM_OPS: 0
  MIN_AREA: 0.8
  RE_PROB: 0
  MIX_PROB: 0
MODEL:
  MODEL_NAME: glc_action
  NUM_CLASSES: 10
  DROPOUT_RATE: 0
MVIT:
  EMBED_DIM: 16
SOLVER:
  BASE_LR: 7.0e-4
  WARMUP_EPOCHS: 1
  MAX_EPOCH: 10
TEST:
  BATCH_SIZE: 24
  NUM_ENSEMBLE_VIEWS: 3
OUTPUT_DIR: runs/demo/action
