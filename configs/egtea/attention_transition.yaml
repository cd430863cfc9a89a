# Attention Transition: 5 epochs of saliency, 5 of transition and 10 of late fusion.
_BASE_: glc.yaml
DATA:
  TRAIN_CROP_SIZE: 224
MODEL:
  MODEL_NAME: attention_transition
  ARGS:
    saliency_epochs: 5
    transition_epochs: 5
    saliency_rate: 1.0e-3 # times BASE_LR
SOLVER:
  OPTIMIZING_METHOD: adam
  BASE_LR: 1.0e-4
  LR_POLICY: steps # with no STEPS, a constant learning rate
  WARMUP_EPOCHS: 0
  MAX_EPOCH: 20
  WEIGHT_DECAY: 0
  CLIP_GRAD_L2NORM: 0
TRAIN:
  BATCH_SIZE: 2
OUTPUT_DIR: runs/egtea/attention_transition
