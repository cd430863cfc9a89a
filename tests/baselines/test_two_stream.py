import math

import pytest
import torch
import torch.nn.functional as F
import torchvision

import glc
from glc.errors import GlcError
from glc.structures import GazeType
from tests.baselines.common import TWO_STREAM_METHODS, make_batch, make_config


def test_streams_match_torchvision_s3d():
    reference = torchvision.models.video.s3d().eval()
    cfg = glc.load_config("egtea/joint_learning.yaml", ["MODEL.ARGS.frames_per_map", 8])
    model = glc.build_model(cfg).eval()
    model.import_trunk(reference.state_dict())
    gray = torch.randn(1, 1, 8, 32, 32)
    with torch.no_grad():
        expected = reference.features(gray.expand(-1, 3, -1, -1, -1))
        assert torch.equal(model.rgb(gray.expand(-1, 3, -1, -1, -1)), expected)
        # Two channels through the mean kernel give 2/3 of three channels through their own.
        actual = model.flow(1.5 * gray.expand(-1, 2, -1, -1, -1))
        assert (actual - expected).norm() < 1e-3 * expected.norm()

    video = torch.empty(1, 3, 24, 224, 224, device="meta")
    flow = torch.empty(1, 2, 24, 224, 224, device="meta")
    logits, _, _ = model.to("meta")._run_streams(video, flow)
    assert logits.shape == (1, 3, 7, 7)


def test_load_streams_rejects_incompatible_weights():
    model = glc.build_model(make_config("simplegaze"))
    with pytest.raises(GlcError, match="not torchvision's S3D"):
        model.import_trunk({"conv1.weight": torch.zeros(1)})
    with pytest.raises(GlcError, match="narrow 1"):
        model.import_trunk({"features.0.0.0.weight": torch.zeros(64, 3, 1, 7, 7)})


@pytest.mark.parametrize("name", TWO_STREAM_METHODS)
def test_loss_gives_every_parameter_a_gradient(name):
    model = glc.build_model(make_config(name))
    loss = model.loss(make_batch([[0.2, 0.7]] * 4, [1, 1, 2, 0]))
    terms = loss.values() if isinstance(loss, dict) else [loss]
    sum(terms).sum().backward()
    assert [key for key, p in model.named_parameters() if not p.grad.any()] == []


def test_simplegaze_loss_targets_fixated_cells_and_skips_other_maps():
    model = glc.build_model(make_config("simplegaze"))
    logits = torch.randn(1, 2, 2, 4)
    batch = make_batch([[0.3, 0.9], [1.0, 0.0], [0.1, 0.1], [0.1, 0.1]], [1, 1, 2, 0])
    target = torch.tensor([[0.0, 0, 0, 1], [0, 1, 0, 0]])
    expected = F.binary_cross_entropy(logits[0, 0].sigmoid(), target, reduction="sum") / math.log(8)
    assert model.compute_gaze_loss(logits, batch).item() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("gaze_type", "prior"),
    [
        (GazeType.SACCADE, torch.full((4,), 0.25)),
        (GazeType.FIXATION, torch.tensor([1e-6, 1 / 16 + 1e-6, 1e-6, 1e-6])),
    ],
)
def test_deep_gaze_prior_is_uniform_outside_fixations(gaze_type, prior):
    model = glc.build_model(make_config("deep_gaze", "MODEL.LOSS_FUNC", "kl_prediction_label"))
    logits = torch.randn(1, 1, 2, 2)
    predicted = (logits.flatten() / 2).softmax(0)
    expected = (predicted * (predicted / (prior / prior.sum())).log()).sum() / math.log(4)
    actual = model.compute_gaze_loss(logits, make_batch([[0.75, 0.25]], [gaze_type]))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-3)


def test_joint_learning_samples_one_map_per_channel():
    torch.manual_seed(0)
    model = glc.build_model(make_config("joint_learning"))
    logits = torch.tensor([[[[0.0, 1, 2]]]])
    features = torch.empty(1, 20000, 1, 1, 3)
    samples = model.compute_pooling_weights(logits, features).view(-1, 3)
    assert torch.allclose(samples.sum(1), torch.ones(20000))
    assert torch.allclose(samples.argmax(1).bincount() / 20000, logits.softmax(3), atol=0.02)
    eval_weights = model.eval().compute_pooling_weights(logits, features)
    assert torch.allclose(eval_weights, (logits / 2).softmax(3))


def test_gaze_mle_rejects_clips_without_action_labels(baseline_data, tmp_path):
    paths = ["DATA.PATH_PREFIX", baseline_data, "OUTPUT_DIR", tmp_path]
    with pytest.raises(GlcError, match="synthetic_train_000_t0 has no action"):
        glc.train(make_config("gaze_mle", "DATA.DATASET", "recordings", *paths))
