import glc
from glc.datasets.readers.egtea import list_clips
from glc.experiments.paper import TABLES
from tests.helpers.common import get_shared_path


def test_published_f1_matches_recall_and_precision():
    """This checks the transcription. Two rows are inconsistent in the paper itself."""
    inconsistent_rows = set()
    for (number, dataset), rows in TABLES.items():
        for row in rows if number < 4 else []:
            f1, recall, precision = row.published
            if abs(f1 - 2 * recall * precision / (recall + precision)) > 0.15:
                inconsistent_rows.add((dataset, row.name))
    assert inconsistent_rows == {("egtea", "mvit"), ("egtea", "simplegaze")}


def test_egtea_participant_split_has_disjoint_participants(tmp_path):
    (tmp_path / "action_annotation").symlink_to(get_shared_path("data/egtea_annotations"))
    overrides = ["DATA.PATH_PREFIX", tmp_path, "DATA.SPLIT_FILE", "egtea_participants"]
    cfg = glc.load_config("egtea/glc.yaml", overrides)
    train_clips = list_clips(cfg, "train")
    test_clips = list_clips(cfg, "test")
    train_participants = {clip.name.split("-")[0] for clip in train_clips}
    test_participants = {clip.name.split("-")[0] for clip in test_clips}
    assert train_participants.isdisjoint(test_participants)
    assert len(test_participants) == 6
    assert len(train_clips) + len(test_clips) == 8299 + 2022
