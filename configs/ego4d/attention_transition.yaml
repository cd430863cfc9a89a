# Attention Transition on Ego4D.
_BASE_: ../egtea/attention_transition.yaml
DATA:
  DATASET: ego4d
  TARGET_FPS: 30
OUTPUT_DIR: runs/ego4d/attention_transition
