# Table 4: MViT + global token + GLC, classifying the mean of the local tokens.
# The other rows inherit this recipe. The augmentation uses the defaults of AUG.
_BASE_: ../glc.yaml
TASK: action
DATA:
  TRAIN_CROP_SIZE: 224
  TEST_CROP_SIZE: 224
MODEL:
  MODEL_NAME: glc_action
  NUM_CLASSES: 106
  DROPOUT_RATE: 0.5
MVIT:
  FUSION_DROPPATH_RATE: 0.25
SOLVER:
  WARMUP_EPOCHS: 12
  MAX_EPOCH: 60
TRAIN:
  BATCH_SIZE: 16
TEST:
  NUM_ENSEMBLE_VIEWS: 10
OUTPUT_DIR: runs/egtea/action/glc_pool
