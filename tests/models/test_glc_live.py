"""GLC Live, with a tiny randomly initialized backbone."""

import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import glc
from glc.video import Mp4Writer
from tests.helpers.models import build_randomized_live_model, make_live_config
from tests.helpers.processes import read_log_records

ABLATIONS = {
    "full": [],
    "no temporal attention": ["LIVE.TEMPORAL", False],
    "no global token": ["LIVE.GLOBAL_TOKEN", False, "LIVE.FUSION", "none"],
    "self-attention": ["LIVE.FUSION", "self_attention"],
}


@pytest.mark.parametrize("ablation", ABLATIONS)
@torch.no_grad()
def test_live_output_depends_on_past_frames_only(ablation):
    model = build_randomized_live_model(*ABLATIONS[ablation])
    video = torch.rand(2, 3, 5, 32, 32)
    log_probabilities = model(video)
    modified_video = video.clone()
    modified_video[:, :, 2] = 0

    is_changed = (model(modified_video) != log_probabilities).any(3).any(2).any(0).tolist()
    is_temporal = model.cfg.LIVE.TEMPORAL
    assert is_changed == [False, False, True, is_temporal, is_temporal]
    torch.testing.assert_close(log_probabilities.exp().sum((2, 3)), torch.ones(2, 5))
    encoded = model.encode_frames(video[0].transpose(0, 1))[None]
    torch.testing.assert_close(model.decode_last_frame(encoded)[0], log_probabilities[0, -1])


def test_untrained_live_model_equals_center_prior(recordings, tmp_path):
    video = torch.rand(1, 3, 4, 32, 32)
    outputs = {}
    for name in ("glc_live", "center_prior"):
        overrides = ["MODEL.MODEL_NAME", name, "SOLVER.MAX_EPOCH", 0]
        model = glc.load(glc.train(make_live_config(recordings, tmp_path / name, *overrides)))
        outputs[name] = model(video)
    torch.testing.assert_close(outputs["glc_live"], outputs["center_prior"])
    assert outputs["glc_live"].exp().max() > 2 / 64  # twice the uniform probability


def test_prior_follows_crop_and_flip(recordings):
    """A prior fitted to one point must peak at that point's position in each augmented sample."""
    model = glc.build_model(make_live_config(recordings, "unused", "DATA.FRAMING", "center_crop"))
    dataset = glc.build_dataset(model.cfg, "train")
    for clip in dataset.clips:
        clip.gaze.xy[:] = [0.4, 0.55]
    model.training_set(dataset)

    batch = default_collate([dataset[epoch, 0] for epoch in range(12)])
    peaks = glc.metrics.find_peaks(model.prior.compute_log_probabilities((256, 256), batch.region))
    torch.testing.assert_close(peaks, batch.gaze[:, 0], atol=0.005, rtol=0)
    assert peaks[:, 0].min() < 0.5 < peaks[:, 0].max()


def test_patch_logit_peaks_at_patch_center():
    overrides = ["DATA.TRAIN_CROP_SIZE", 128, "DATA.TEST_CROP_SIZE", 128]
    overrides += ["DATA.TRAIN_JITTER_SCALES", [128, 128], "BACKBONE.ARGS.patch_size", 16]
    model = glc.build_model(make_live_config("", "unused", *overrides))
    logits = torch.zeros(8, 8)
    logits[1, 6] = 50
    peak = glc.metrics.find_peaks(model._to_log_probabilities(logits.view(1, 1, 64)))
    assert peak.flatten().tolist() == [6.5 / 8, 1.5 / 8]


def test_build_model_reports_all_invalid_live_settings():
    cfg = make_live_config("", "unused", "LIVE.GLOBAL_TOKEN", False, "LIVE.HEADS", 5)
    with pytest.raises(glc.GlcError, match=r"(?s)LIVE\.HEADS.*LIVE\.GLOBAL_TOKEN"):
        glc.build_model(cfg)


def test_distillation_logs_loss_terms_and_stays_causal(recordings, tmp_path):
    model = glc.load(glc.train(make_live_config(recordings, tmp_path, "LIVE.DISTILLATION", 2)))
    record = read_log_records(tmp_path)[-1]
    terms = [record[f"loss/{name}"] for name in ("gaze", "look_ahead", "distillation")]
    assert sum(terms) == pytest.approx(record["loss"])
    assert record["loss/gaze"] != record["loss/look_ahead"]
    video = torch.rand(1, 3, 4, 32, 32)
    torch.testing.assert_close(model(video)[:, :2], model(video[:, :, :2]))


def write_flashing_square_recording(directory, seed):
    """Write two identical squares. The target flashes red, and is fixated only between flashes."""
    rng = np.random.default_rng(seed)
    centers = np.stack(np.divmod(rng.choice(16, 2, replace=False), 4), 1) * 16 + 8
    x, y = centers[0] / 64
    rows = ["time_s,x,y,type"]
    directory.mkdir(parents=True)
    with Mp4Writer(directory / "video.mp4", (64, 64), 8, threads="1") as writer:
        for frame_index in range(12):
            is_flash = frame_index % 2 == 0
            frame = np.full((64, 64, 3), 20 + seed, np.uint8)
            for square_index, center in enumerate(centers):
                color = (255, 30, 30) if is_flash and square_index == 0 else (200, 200, 200)
                cv2.rectangle(frame, center - 7, center + 7, color, -1)
            writer.write(frame)
            rows.append(f"{frame_index / 8},{x},{y},{'blink' if is_flash else 'fixation'}")
    (directory / "gaze.csv").write_text("\n".join(rows))
    (directory / "recording.yaml").write_text("marker_is_real: true")


@pytest.mark.slow
def test_temporal_attention_finds_target_visible_only_in_earlier_frames(tmp_path):
    for seed in range(44):
        split = "train" if seed < 32 else "test"
        write_flashing_square_recording(tmp_path / "data" / split / f"r{seed}", seed)
    overrides = ["DATA.TARGET_FPS", 8, "DATA.SAMPLING_RATE", 1, "SOLVER.MAX_EPOCH", 30]
    overrides += ["SOLVER.BASE_LR", 0.01, "TEST.PROTOCOL", "dense"]

    def train_and_score(is_temporal):
        output_directory = tmp_path / f"temporal_{is_temporal}"
        cfg = make_live_config(
            tmp_path / "data", output_directory, *overrides, "LIVE.TEMPORAL", is_temporal
        )
        glc.train(cfg)
        return glc.test(cfg)["information_gain"]

    per_frame_gain = train_and_score(is_temporal=False)
    assert per_frame_gain > 2
    # Distinguishing the two squares is worth one bit.
    assert train_and_score(is_temporal=True) > per_frame_gain + 0.7
