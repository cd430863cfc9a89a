# EGTEA Gaze+ split 3, by Yin Li, Miao Liu and James M. Rehg.
# The lists come with the dataset; paths are from DATA.PATH_PREFIX.
train: action_annotation/train_split3.txt
test: action_annotation/test_split3.txt

# SHA-256 of the sorted clip names, joined by newlines.
published:
  train: {clips: 8300, sha256: 4d8b3b1453cb23e90ed57eee9dbd23bd8045c692f1f458d16d3635910a8b035b}
  test: {clips: 2021, sha256: 9ca79423d44ba8424864dcc62b211e1f931223751ee2485a609f09a254da6c0a}
