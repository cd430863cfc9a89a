# EGTEA Gaze+ split 1, by Yin Li, Miao Liu and James M. Rehg. The GLC paper uses this one.
# The lists come with the dataset; paths are from DATA.PATH_PREFIX.
train: action_annotation/train_split1.txt
test: action_annotation/test_split1.txt

# SHA-256 of the sorted clip names, joined by newlines.
published:
  train: {clips: 8299, sha256: fefa87d8adb8c6cd4ccaadb6606b2a709bceb72f36a79d09830fe724cdc6fcda}
  test: {clips: 2022, sha256: 654a65bd1d110ec61b6afac485f6c728214944df0c1228de7ec44218a5e4608c}
