"""The config of a tiny action recognition model."""

import glc
from tests.helpers.common import TINY_OVERRIDES

AUGMENTATION = ["AUG.NUM_OPS", 4, "AUG.MIN_AREA", 0.08, "AUG.RE_PROB", 0.25, "AUG.MIX_PROB", 1]


def make_action_config(data_root="", output_directory="unused", *overrides):
    """Return the action demo's config with a tiny model and every augmentation enabled."""
    paths = ["DATA.PATH_PREFIX", data_root, "OUTPUT_DIR", output_directory]
    return glc.load_config("demo/action.yaml", [*TINY_OVERRIDES, *AUGMENTATION, *paths, *overrides])
