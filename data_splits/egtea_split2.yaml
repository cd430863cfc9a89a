# EGTEA Gaze+ split 2, by Yin Li, Miao Liu and James M. Rehg.
# The lists come with the dataset; paths are from DATA.PATH_PREFIX.
train: action_annotation/train_split2.txt
test: action_annotation/test_split2.txt

# SHA-256 of the sorted clip names, joined by newlines.
published:
  train: {clips: 8299, sha256: ec1b70a7d2d83c853f0c83cdbdaefe8a2a47e6125e32bf13c603098dbb380c3f}
  test: {clips: 2022, sha256: e6ec87709c0b053808ac719283535bfb08bb2b45c8cc611ca7af799590d93392}
