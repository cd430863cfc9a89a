"""Dataset readers, which yield `Clip | DataIssue` and never apply DATA.LABEL_LAG.

`egtea`, `ego4d` and `egoexo4d` read the public datasets. `study` reads a directory tree of a
user's own recordings (DATA.DATASET recordings), in the formats of the `trackers` package.
"""
