# All of EGTEA Gaze+, with every fifth participant held out. The published splits test on
# recordings that they also train on; this one does not, and is not comparable with them.
train:
  lists: [action_annotation/train_split1.txt, action_annotation/test_split1.txt]
  participants: [OP01, OP02, OP04, OP05, OP06, P01, P03, P04, P05, P06, P08, P09, P10, P11, P13,
    P14, P15, P16, P18, P19, P20, P21, P23, P24, P25, P26]
test:
  lists: [action_annotation/train_split1.txt, action_annotation/test_split1.txt]
  participants: [OP03, P02, P07, P12, P17, P22]
