# GLC Live at camera rate on two CPU cores, with `--precision int8`. The backbone runs 10 of its 12
# blocks, on 76 of its 256 patch tokens: the central 4 x 4, and the others merged 2 x 2.
_BASE_: live.yaml
BACKBONE:
  ARGS: {depth: 10}
  CENTER_SIZE: 4
OUTPUT_DIR: runs/recordings/live_fast
