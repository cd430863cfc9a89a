# GBVS on the demo's synthetic clips.
_BASE_: ../demo.yaml
MODEL:
  MODEL_NAME: gbvs
OUTPUT_DIR: runs/demo/gbvs
