# The paper's model and recipe on Ego-Exo4D. Set DATA.PATH_PREFIX to the download directory.
# It trains on the dataset's `train` takes, and tests on its `val` takes.
_BASE_: ../ego4d/glc.yaml
DATA:
  DATASET: egoexo4d
OUTPUT_DIR: runs/egoexo4d/glc
