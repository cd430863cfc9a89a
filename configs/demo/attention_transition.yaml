# A narrow Attention Transition on the synthetic clips of `glc demo`.
_BASE_: ../demo.yaml
MODEL:
  MODEL_NAME: attention_transition
  ARGS:
    narrow: 8
    max_flow: 16
    saliency_epochs: 5
    transition_epochs: 1
    saliency_rate: 0.5
SOLVER:
  BASE_LR: 2.0e-3
  LR_POLICY: steps
  WARMUP_EPOCHS: 0
  MAX_EPOCH: 8
TRAIN:
  BATCH_SIZE: 4
OUTPUT_DIR: runs/demo/attention_transition
