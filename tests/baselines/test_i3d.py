import subprocess
import sys

import pytest
import torch

import glc
from glc.baselines.i3d import I3D, KINETICS_URL, InflatedResNet
from glc.config import override_config
from glc.engine.optimizer import get_learning_rate
from glc.weights import initialize_model, read_initial_weights
from tests.helpers.common import ROOT
from tests.helpers.pytorchvideo_reference import import_pytorchvideo

hub = import_pytorchvideo("models.hub.resnet")


def make_config(*overrides):
    small = ["DATA.TRAIN_CROP_SIZE", 32, "DATA.TEST_CROP_SIZE", 64, "MODEL.ARGS.width", 4]
    single_process = ["DATA_LOADER.NUM_WORKERS", 0, "NUM_GPUS", 0]
    return glc.load_config("demo/i3d_r50.yaml", [*small, *single_process, *overrides])


def test_i3d_has_published_shapes():
    with torch.device("meta"):
        model = glc.build_model(glc.load_config("egtea/i3d_r50.yaml"))
        video = torch.empty(1, 3, 8, 256, 256)
        assert [tuple(x.shape[1:]) for x in model.extract_features(video)] == [
            (64, 8, 64, 64), (256, 4, 64, 64), (512, 4, 32, 32), (1024, 4, 16, 16), (2048, 4, 8, 8)
        ]  # fmt: skip
        assert model(video).shape == (1, 8, 64, 64)
        assert model(video[..., :224, :224]).shape == (1, 8, 56, 56)
    stem, res2, _, *later = model.encoder.blocks
    assert stem.conv.kernel_size == (5, 7, 7)
    assert [[b.branch2.conv_a.kernel_size[0] for b in s.res_blocks] for s in (res2, *later)] == [
        [3, 3, 3], [3, 1, 3, 1], [3, 1, 3, 1, 3, 1], [1, 3, 1]
    ]  # fmt: skip
    channels = [(2048, 1024), (1024, 512), (512, 256), (256, 64)]
    assert sum(p.numel() for p in model.decoder.parameters()) == sum(
        27 * inputs * outputs + 3 * outputs for inputs, outputs in channels
    )


@pytest.mark.parametrize(
    ("dataset", "epochs", "peak"), [("egtea", 25, 0.09045), ("ego4d", 15, 0.075)]
)
def test_i3d_config_warms_up_to_cosine_schedule(dataset, epochs, peak):
    solver = glc.load_config(f"{dataset}/i3d_r50.yaml").SOLVER
    learning_rates = [get_learning_rate(solver, epoch) for epoch in (0, 5, epochs)]
    assert learning_rates == pytest.approx([0.01, peak, 0], abs=1e-5)


def test_backbone_initial_state_dict_equals_pytorchvideo():
    torch.manual_seed(0)
    expected = hub.i3d_r50(head=None).state_dict()
    torch.manual_seed(0)
    actual = InflatedResNet(width=64, max_blocks=6).state_dict()
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("max_blocks", [1, 2, 6])
def test_backbone_training_step_matches_pytorchvideo(max_blocks):
    torch.manual_seed(0)
    reference = hub.i3d_r50(head=None, stem_dim_out=4).double()
    for index in (1, 3, 4, 5):
        del reference.blocks[index].res_blocks[max_blocks:]
    for name, parameter in reference.named_parameters():
        if "norm" in name:  # the initial zeros would disable the residual branches
            torch.nn.init.uniform_(parameter, 0.5, 1)
    backbone = InflatedResNet(width=4, max_blocks=max_blocks).double()
    backbone.load_state_dict(reference.state_dict())

    video = torch.randn(2, 3, 8, 32, 64, dtype=torch.float64)
    expected = reference(video)
    actual = backbone.blocks(video)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(backbone.state_dict(), reference.state_dict())  # running statistics
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), list(backbone.parameters())),
        torch.autograd.grad(expected.square().sum(), list(reference.parameters())),
    )


def test_kinetics_url_equals_pytorchvideo():
    assert hub.checkpoint_paths["i3d_r50"] == KINETICS_URL


def test_imported_checkpoint_matches_pytorchvideo_features(tmp_path, monkeypatch):
    torch.manual_seed(0)
    reference = hub.i3d_r50(stem_dim_out=4).eval()
    for name, tensor in reference.state_dict().items():
        if "norm" in name and tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    path = tmp_path / "hub/checkpoints/I3D_8x8_R50.pyth"
    path.parent.mkdir(parents=True)
    torch.save({"model_state": reference.state_dict()}, path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # `pretrained` finds it there
    video = torch.rand(1, 3, 8, 32, 32)
    expected = torch.nn.Sequential(*reference.blocks[:-1])((video - 0.45) / 0.225)
    assert expected.std() > 0
    for source in (path, "pretrained"):
        cfg = make_config("MODEL.ARGS.max_blocks", 6, "TRAIN.CHECKPOINT_FILE_PATH", source)
        model = glc.build_model(cfg).eval()
        initialize_model(model, read_initial_weights(cfg))
        torch.testing.assert_close(model.extract_features(video)[-1], expected)
    with pytest.raises(glc.GlcError, match=r"blocks\.0\.conv\.weight has shape"):
        initialize_model(glc.build_model(override_config(cfg, ["MODEL.ARGS.width", 8])), None)
    with pytest.raises(glc.GlcError, match="it lacks"):
        model.import_trunk({"conv_proj.weight": video})


def test_activation_checkpointing_preserves_gradients():
    gradients = []
    for grad_checkpointing in (False, True):
        torch.manual_seed(0)
        model = I3D(width=2, max_blocks=1)
        model.grad_checkpointing = grad_checkpointing
        model(torch.rand(2, 3, 8, 32, 32))[..., 0, 0].sum().backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_i3d_trains_with_sgd_and_tests_on_larger_crop(recordings, tmp_path):
    solver = ["SOLVER.MAX_EPOCH", 2, "SOLVER.OPTIMIZING_METHOD", "sgd", "TRAIN.BATCH_SIZE", 4]
    cfg = make_config("DATA.PATH_PREFIX", recordings, "OUTPUT_DIR", tmp_path, *solver)
    model = glc.load(glc.train(cfg))
    assert model.decoder[0][2].num_batches_tracked == 3  # precise BatchNorm, over one epoch
    assert glc.test(cfg)["clips"] == 5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("DATA.NUM_FRAMES", 4),
        ("DATA.TEST_CROP_SIZE", 48),
        ("MODEL.ARGS.width", 0),
        ("MODEL.ARGS.max_blocks", 1.5),
    ],
)
def test_build_i3d_rejects_invalid_size(key, value):
    with pytest.raises(glc.GlcError, match=key):
        glc.build_model(make_config(key, value))


def test_i3d_builds_without_pytorchvideo():
    script = (
        "import sys; sys.modules['pytorchvideo'] = None; sys.modules['fvcore'] = None; "
        "import glc; glc.build_model(glc.load_config('demo/i3d_r50.yaml'))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=300)
