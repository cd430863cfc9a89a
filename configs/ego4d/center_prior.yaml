# Center Prior: one Gaussian, fitted to the training fixations.
_BASE_: glc.yaml
MODEL:
  MODEL_NAME: center_prior
OUTPUT_DIR: runs/ego4d/center_prior
