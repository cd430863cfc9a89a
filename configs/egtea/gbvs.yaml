# Graph-Based Visual Saliency. It has no parameters, so it can be tested without training.
_BASE_: glc.yaml
MODEL:
  MODEL_NAME: gbvs
OUTPUT_DIR: runs/egtea/gbvs
