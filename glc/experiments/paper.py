"""The paper's tables: their rows, each row's config, and the published scores in percent."""

from pathlib import Path
from typing import NamedTuple

DEMO_DIRECTORY = Path("runs/demo")  # the directory of the demo configs' data
DATASET_LABELS = {"egtea": "EGTEA Gaze+", "ego4d": "Ego4D"}
PUBLISHED_SPLITS = {"egtea": "egtea_split1", "ego4d": "ego4d"}
# The number of test clips without gaze in a complete download.
EXPECTED_SKIP_COUNTS = {"egtea_split1": 1, "ego4d": 0}
TITLES = {
    1: "global embedding and Global-Local Correlation",
    2: "earlier methods",
    3: "earlier methods",
    4: "action recognition",
}


class Row(NamedTuple):
    """A method in one of the paper's tables."""

    label: str
    name: str  # its config is configs/<dataset>/<name>.yaml
    published: tuple[float, float, float]  # F1, recall, precision; or top-1, top-5, mean class


# By table number and dataset. The last row of each is the paper's complete model.
TABLES = {
    (1, "egtea"): [
        Row("MViT", "mvit", (43.0, 57.8, 35.4)),
        Row("MViT + (a)", "mvit_a", (43.4, 58.4, 34.5)),
        Row("MViT + (b)", "mvit_b", (43.5, 59.2, 34.4)),
        Row("MViT + (c)", "mvit_c", (43.7, 58.3, 34.9)),
        Row("MViT + (d)", "mvit_d", (43.9, 59.0, 34.9)),
        Row("MViT + (d) + SA", "mvit_d_sa", (44.1, 58.8, 35.3)),
        Row("MViT + (d) + GLC", "glc", (44.8, 61.2, 35.3)),
    ],
    (1, "ego4d"): [
        Row("MViT", "mvit", (40.9, 57.4, 31.7)),
        Row("MViT + (a)", "mvit_a", (41.5, 56.8, 32.6)),
        Row("MViT + (b)", "mvit_b", (41.4, 57.3, 32.4)),
        Row("MViT + (c)", "mvit_c", (41.3, 57.5, 32.2)),
        Row("MViT + (d)", "mvit_d", (41.7, 57.6, 32.7)),
        Row("MViT + (d) + SA", "mvit_d_sa", (42.1, 58.5, 32.9)),
        Row("MViT + (d) + GLC", "glc", (43.1, 57.0, 34.7)),
    ],
    (2, "egtea"): [
        Row("Center Prior", "center_prior", (10.7, 32.0, 6.4)),
        Row("GBVS", "gbvs", (15.7, 45.1, 9.5)),
        Row("EgoGaze", "egogaze", (16.3, 16.3, 16.3)),
        Row("SimpleGaze", "simplegaze", (31.3, 41.8, 16.1)),
        Row("Deep Gaze", "deep_gaze", (34.5, 43.1, 28.7)),
        Row("Gaze MLE", "gaze_mle", (26.6, 35.7, 21.3)),
        Row("Joint Learning", "joint_learning", (34.0, 42.7, 28.3)),
        Row("Attention Transition", "attention_transition", (37.2, 51.9, 29.0)),
        Row("I3D-R50", "i3d_r50", (40.9, 57.2, 31.8)),
        Row("MViT", "mvit", (43.0, 57.8, 35.4)),
        Row("GLC", "glc", (44.8, 61.2, 35.3)),
    ],
    (3, "ego4d"): [
        Row("Center Prior", "center_prior", (14.9, 21.9, 11.3)),
        Row("GBVS", "gbvs", (18.0, 47.2, 11.1)),
        Row("Attention Transition", "attention_transition", (36.4, 47.6, 29.5)),
        Row("I3D-R50", "i3d_r50", (37.5, 52.5, 29.2)),
        Row("MViT", "mvit", (40.9, 57.4, 31.7)),
        Row("GLC", "glc", (43.1, 57.0, 34.7)),
    ],
    (4, "egtea"): [
        Row("MViT, class token", "action/mvit_cls", (64.64, 89.22, 54.02)),
        Row("MViT, pooling", "action/mvit_pool", (63.45, 88.72, 55.34)),
        Row("MViT + global token, class token", "action/global_cls", (64.44, 88.72, 55.28)),
        Row("MViT + global token, pooling", "action/global_pool", (63.06, 88.53, 54.15)),
        Row("MViT + global token + GLC, class token", "action/glc_cls", (64.79, 88.67, 56.77)),
        Row("MViT + global token + GLC, pooling", "action/glc_pool", (65.33, 89.12, 57.26)),
    ],
}
