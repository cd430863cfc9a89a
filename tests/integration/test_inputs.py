"""Extra inputs, on clips whose video is constant, so that only the inputs reveal the gaze."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from timm.data.auto_augment import NAME_TO_OP
from torch.utils.data import default_collate

import glc
from glc.cli import main
from glc.config import hash_plugins, override_config
from glc.config.loader import import_plugin
from glc.datasets.action import augment_window
from glc.datasets.inputs import INPUTS, InputArray
from glc.datasets.pack_writer import write_pack
from glc.datasets.synthetic import write_action_dataset
from glc.engine.dataset_check import check_dataset
from glc.inference import export, predict_videos
from glc.inference.backends import CompiledBackend
from glc.inference.stream import predict_live
from glc.models.builders import build_gaze_network
from glc.models.gaze import GazeNetwork
from glc.weights import initialize_model
from tests.helpers.actions import make_action_config
from tests.helpers.common import ROOT, make_tiny_config
from tests.helpers.recordings import write_generic

PLUGIN = ROOT / "tests" / "helpers" / "input_plugin.py"
FRAME_COUNT = 36
FRAME_SIZE = (64, 48)
TEST_VIDEO = "test/test_0/video.mp4"


def draw_masks(xy):
    """Return a disk at each position (N, 2), at 3/4 of the video's resolution."""
    y, x = np.mgrid[:36, :48] + 0.5
    return np.hypot(x - 48 * xy[:, :1, None], y - 36 * xy[:, 1:, None]) < 4


def make_config(root, output_directory="unused", *overrides):
    return make_tiny_config(
        root,
        output_directory,
        *["PLUGINS", f"[{PLUGIN}]", "MODEL.MODEL_NAME", "mask_convolution"],
        *["DATA.INPUTS", "[mask]", "DATA.RANDOM_FLIP", True, "DATA.VAL_FRACTION", 0],
        *["SOLVER.BASE_LR", 0.02, "SOLVER.MAX_EPOCH", 8],
        *overrides,
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Recordings with three fixations each, at random positions."""
    root = tmp_path_factory.mktemp("inputs")
    rng = np.random.default_rng(0)
    for split, count in {"train": 12, "test": 4}.items():
        for index in range(count):
            xy = rng.uniform(0.25, 0.75, (3, 2)).repeat(FRAME_COUNT // 3, 0)
            directory = root / split / f"{split}_{index}"
            # The gray frames differ in count, so that no video is a copy of another.
            gray_count = index + 12 * (split == "test")
            write_generic(directory, FRAME_COUNT, x=xy[:, 0], y=xy[:, 1], gray_count=gray_count)
            np.save(directory / "video.mask.npy", draw_masks(xy))
            np.save(directory / "video.motion.npy", xy - 0.5)
    return root


@pytest.fixture
def root_copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "data")


@pytest.fixture(scope="module")
def trained_cfg(root, tmp_path_factory):
    cfg = make_config(root, tmp_path_factory.mktemp("run"))
    glc.train(cfg)
    return cfg


@pytest.fixture
def model(trained_cfg):
    return glc.load(trained_cfg.OUTPUT_DIR)


def change_one_pixel(video):
    masks = np.load(video.with_suffix(".mask.npy"))
    masks[17, 0, 0] = True
    np.save(video.with_suffix(".mask.npy"), masks)


def compute_prediction_error(root, weights, output_directory, *options):
    """Return the median distance in pixels between `glc predict` and the test gaze."""
    arguments = [root / "test", "--weights", weights, "--out", output_directory, *options]
    main(["predict", "--plugin", str(PLUGIN), *map(str, arguments)])
    errors = []
    for directory in (root / "test").iterdir():
        expected = pd.read_csv(directory / "gaze.csv")[["x", "y"]].to_numpy() * FRAME_SIZE
        [path] = (output_directory / directory.name).glob("*.csv")
        errors += np.hypot(*(pd.read_csv(path)[["x", "y"]].to_numpy() - expected).T).tolist()
    return np.median(errors)


@pytest.mark.parametrize("source", ["video", "pack"])
def test_model_with_input_beats_its_ablation(root, root_copy, tmp_path, source):
    cfg = make_config(root_copy, "unused", "TEST.PROTOCOL", "dense")
    if source == "pack":
        cfg = override_config(cfg, ["DATA.PACK_DIR", str(tmp_path / "pack")])
        write_pack(cfg)
        shutil.rmtree(root_copy)
    errors = {}
    for name, inputs in {"mask": "[mask]", "ablation": "[]"}.items():
        run_cfg = override_config(cfg, ["DATA.INPUTS", inputs, "OUTPUT_DIR", str(tmp_path / name)])
        glc.train(run_cfg)
        errors[name] = [
            glc.test(override_config(run_cfg, ["TEST.PROTOCOL", protocol]))["peak_distance"]
            for protocol in ("paper", "dense")
        ]
        errors[name] += [
            compute_prediction_error(root, tmp_path / name, tmp_path / f"{name}_{n}", "--every", n)
            for n in (1, 2)
        ]
    assert max(errors["mask"][2:]) < 2  # pixels, where the frame's center would give about 11
    assert (np.array(errors["mask"]) < np.array(errors["ablation"]) / 3).all()


def test_dataset_transforms_each_kind_with_the_gaze(root):
    cfg = make_config(root, "unused", "DATA.INPUTS", "[mask,motion,level]")
    dataset = glc.build_dataset(cfg, "train")
    signs = set()
    for index in range(len(dataset)):
        sample = dataset[0, index]
        masks = sample.inputs["mask"]
        centers = (torch.arange(32) + 0.5) / 32
        centroids = torch.stack([masks.sum(1) @ centers, masks.sum(2) @ centers], 1)
        centroids /= masks.sum((1, 2))[:, None]
        assert (centroids - sample.gaze)[sample.labelled].abs().max() < 0.06
        sign = -1 if sample.region[0] > sample.region[2] else 1
        expected = sample.inputs["level"] * torch.tensor([sign, 1])
        assert torch.equal(sample.inputs["motion"], expected)
        signs.add(sign)
    assert signs == {-1, 1}


def test_mixture_reads_inputs_from_videos_and_packs(root, tmp_path):
    cfg = make_config(root, "unused", "DATA.INPUTS", "[mask,motion]")
    write_pack(override_config(cfg, ["DATA.PACK_DIR", str(tmp_path)]))
    videos = {"DATASET": "recordings", "PATH_PREFIX": str(root)}
    sources = {"videos": videos, "pack": videos | {"PACK_DIR": str(tmp_path)}}
    overrides = ["DATA.PATH_PREFIX", "", "DATA.SOURCES", sources]
    mixture = glc.build_dataset(override_config(cfg, overrides), "test")
    expected = [sample.inputs for sample in glc.build_dataset(cfg, "test")]
    torch.testing.assert_close([sample.inputs for sample in mixture], expected * 2, rtol=0, atol=0)


def test_dataset_reads_rows_from_the_clip_start(root):
    dataset = glc.build_dataset(make_config(root, "unused", "DATA.INPUTS", "[level]"), "test")
    clip = replace(dataset.clips[0], start=20)
    rows = dataset.source.read_inputs(clip, [0, 5], ["level"])["level"]
    assert (rows == np.load(clip.video.with_suffix(".motion.npy"))[[20, 25]]).all()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (None, "cannot be read: FileNotFoundError"),
        (np.zeros((35, 8, 8)), "has 35 rows, but there are 36 frames"),
        (np.zeros((36, 8)), r"has rows of shape \(8,\)"),
        (np.zeros((36, 1, 8, 8)), r"has rows of shape \(1, 8, 8\)"),
        (np.zeros((36, 8, 8, 2)), r"has the channel shape \(2,\)"),
        (np.insert(np.zeros((35, 8, 8)), 19, np.nan, 0), "has NaN or Inf at frame 19"),
        (np.full((36, 8, 8), "a"), "has dtype <U1"),
    ],
)
def test_invalid_input_is_rejected_before_training(root_copy, tmp_path, array, message):
    path = root_copy / "train" / "train_3" / "video.mask.npy"
    path.unlink()
    if array is not None:
        np.save(path, array)
    cfg = make_config(root_copy, tmp_path / "run", "DATA.MAX_UNREADABLE", 0.5)
    pattern = f"Input 'mask' of .*train_3/video.mp4 {message}"
    with pytest.raises(glc.GlcError, match=pattern):
        glc.train(cfg)
    with pytest.raises(glc.GlcError, match=pattern):
        check_dataset(cfg, decode=False)


def test_input_checksum_reads_a_bounded_number_of_rows_at_once(monkeypatch):
    import_plugin(str(PLUGIN))
    array = InputArray("mask", np.broadcast_to(np.uint8(1), (40, 1024, 1024)), 40, "a video")
    read_rows = array.read_rows
    row_counts = []
    monkeypatch.setattr(array, "read_rows", lambda i: row_counts.append(len(i)) or read_rows(i))
    array.compute_checksum()
    assert row_counts == [4] * 10


@pytest.mark.parametrize("causal", [False, True])
def test_predict_and_stream_equal_forward(root, model, causal):
    model.causal = causal
    video = root / TEST_VIDEO
    frames = list(glc.video.stream_frames(video))
    masks = np.load(video.with_suffix(".mask.npy"))
    from_path = glc.predict(model, video, heatmaps=True)
    pixels = torch.from_numpy(from_path.view.pixels(frames)).movedim(3, 0)[None]
    inputs = {"mask": torch.from_numpy(from_path.view.pixels(masks.astype(np.float32)))[None]}
    expected = model(pixels, inputs)[0].exp().detach().numpy()

    from_frames = glc.predict(model, frames, fps=30, heatmaps=True, inputs={"mask": masks})
    stream = glc.GazeStream(model, fps=30)
    streamed = [stream(f, inputs={"mask": m}).heatmap for f, m in zip(frames, masks, strict=True)]
    for actual in (from_path.heatmaps, from_frames.heatmaps, streamed):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    rounded = glc.predict(model, video, heatmaps=True, precision="bfloat16")
    np.testing.assert_allclose(rounded.heatmaps, expected, atol=0.01)


def test_predict_live_reads_the_inputs_of_a_file(root, model):
    expected = glc.predict(model, root / TEST_VIDEO).points
    predictions = list(predict_live(glc.GazeStream(model), str(root / TEST_VIDEO)))
    assert predictions[-1].frame_index == FRAME_COUNT - 1
    for frame_index, estimate, *_ in predictions:
        np.testing.assert_allclose(estimate.point, expected[frame_index], atol=0.01)


def test_compiled_model_takes_inputs(root, model, monkeypatch):
    compile_function = torch.compile
    options = {"backend": "eager", "fullgraph": True}
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_function(f, **options))
    compiled = CompiledBackend(model)
    compiled.batch_size = 3
    dataset = glc.build_dataset(model.cfg, "train")
    batch = default_collate([dataset[0, index] for index in range(4)])
    torch.testing.assert_close(compiled.forward_batch(batch), model.forward_batch(batch))
    torch.testing.assert_close(torch.compile(model.loss)(batch), model.loss(batch))


def test_unsupported_uses_of_inputs_are_rejected_by_name(root, model, tmp_path, monkeypatch):
    frames = np.zeros((4, 48, 64, 3), np.uint8)
    calls = [
        lambda: glc.predict(model, frames, fps=30),
        lambda: glc.GazeStream(model, fps=30)(frames[0]),
        lambda: glc.GazeStream(model, precision="int8"),
        lambda: export(model, tmp_path / "model.onnx"),
        lambda: next(predict_live(glc.GazeStream(model), str(tmp_path))),
        lambda: glc.build_model(make_config(root, "unused", "MODEL.MODEL_NAME", "glc")),
        lambda: glc.build_model(make_config(root, "unused", "MODEL.MODEL_NAME", "center_prior")),
    ]
    for call in calls:
        with pytest.raises(glc.GlcError, match=r"DATA.INPUTS (is )?\['mask'\]"):
            call()
    monkeypatch.delitem(INPUTS.entries, "mask")
    with pytest.raises(glc.GlcError, match=r"DATA\.INPUTS: 'mask' is unknown"):
        glc.predict(model.cfg.OUTPUT_DIR, root / TEST_VIDEO)


def test_changed_input_invalidates_runs_packs_and_predictions(root_copy, tmp_path):
    cfg = make_config(root_copy, tmp_path / "run", "SOLVER.MAX_EPOCH", 2)
    pack_cfg = override_config(cfg, ["DATA.PACK_DIR", str(tmp_path / "pack")])
    video = root_copy / "train" / "train_0" / "video.mp4"
    glc.train(cfg)
    write_pack(pack_cfg)
    assert json.loads((tmp_path / "pack" / "pack.json").read_text())["version"] == 3
    arguments = (cfg.OUTPUT_DIR, video, tmp_path / "predictions")
    assert [predict_videos(*arguments).predicted_count for _ in range(2)] == [1, 0]

    change_one_pixel(video)
    assert predict_videos(*arguments).predicted_count == 1
    with pytest.raises(glc.GlcError, match="videos or inputs have changed"):
        glc.train(cfg)
    with pytest.raises(glc.GlcError, match=r"is stale: the input 'mask' of .*train_0"):
        glc.build_dataset(pack_cfg, "train")
    with pytest.raises(glc.GlcError, match="contains a pack with different data"):
        write_pack(pack_cfg)


def test_evaluate_passes_inputs_to_a_plain_module_and_hashes_them(root_copy):
    class MaskModule(torch.nn.Module):
        def forward(self, video, inputs):
            return inputs["mask"][:, :, ::4, ::4]

    cfg = make_config(root_copy)
    metrics = glc.evaluate(MaskModule(), cfg)
    assert metrics["peak_distance"] < 0.15
    change_one_pixel(root_copy / TEST_VIDEO)
    assert glc.evaluate(MaskModule(), cfg)["videos_checksum"] != metrics["videos_checksum"]


def test_hash_plugins_covers_each_selected_input(tmp_path, monkeypatch):
    monkeypatch.setattr(INPUTS, "entries", {})

    def hash_inputs(scale):
        for name in ("first", "second"):
            path = tmp_path / f"{name}_input.py"
            value = scale if name == "second" else 0
            path.write_text(
                f"import glc\n@glc.register_input('{name}', kind='vector')\n"
                f"def read_input(video):\n    return {value}\n"
            )
            import_plugin(str(path))
        return hash_plugins(make_tiny_config("", "unused", "DATA.INPUTS", "[first,second]"))

    assert hash_inputs(1) == hash_inputs(1) != hash_inputs(22)


def test_training_with_a_worker_equals_training_without(root, model, tmp_path):
    cfg = make_config(root, tmp_path, "DATA_LOADER.NUM_WORKERS", 1)
    glc.train(cfg)
    write_pack(override_config(cfg, ["DATA.PACK_DIR", str(tmp_path / "pack")]))
    torch.testing.assert_close(glc.load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_subclass_of_glc_loads_a_backbone_and_uses_its_input(root, monkeypatch):
    cfg = make_config(root, "unused", "MODEL.MODEL_NAME", "mask_glc")
    model = glc.build_model(override_config(cfg, ["TRAIN.CHECKPOINT_FILE_PATH", "pretrained"]))
    expected = build_gaze_network(cfg).encoder.state_dict()
    monkeypatch.setattr(GazeNetwork, "download_trunk", lambda self: expected)
    monkeypatch.setattr(
        "glc.models.gaze.load_kinetics_weights",
        lambda encoder, tensors: str(encoder.load_state_dict(tensors)),
    )
    random_names = initialize_model(model, None)
    torch.testing.assert_close(model.encoder.state_dict(), expected)
    assert {name.partition(".")[0] for name in random_names} == {"decoder", "embed_mask"}
    model.loss(default_collate([glc.build_dataset(cfg, "train")[0, 0]])).sum().backward()
    assert model.embed_mask.weight.grad.abs().sum() > 0


def test_action_augmentation_keeps_image_inputs_aligned_with_frames(monkeypatch):
    for name in NAME_TO_OP:  # without color operations, the frames can be compared with the mask
        if not any(word in name for word in ("Rotate", "Shear", "Translate")):
            monkeypatch.setitem(NAME_TO_OP, name, lambda image, *_args, **_kwargs: image)
    cfg = make_action_config("", "unused", "PLUGINS", f"[{PLUGIN}]", "AUG.RE_PROB", 0)
    y, x = np.mgrid[:72, :96]
    masks = np.exp(-((x - 36) ** 2 + (y - 30) ** 2) / 100)[None]
    frames = (128 + 127 * masks[..., None].repeat(3, 3)).astype(np.uint8)  # timm pads with 128
    for seed in range(20):
        video, inputs = augment_window(cfg, frames, {"mask": masks}, np.random.default_rng(seed))
        np.testing.assert_allclose(inputs["mask"], (video[..., 0] - 128.0) / 127, atol=0.06)


def test_action_augmentation_negates_vectors_of_flipped_frames():
    overrides = ["PLUGINS", f"[{PLUGIN}]", "AUG.RE_PROB", 0, "AUG.NUM_OPS", 0]
    cfg = make_action_config("", "unused", *overrides)
    frames = np.tile(np.arange(64, dtype=np.uint8)[:, None], (1, 48, 1, 3))  # brighter with x
    for seed in range(10):
        rng = np.random.default_rng(seed)
        video, inputs = augment_window(cfg, frames, {"motion": np.ones((1, 2))}, rng)
        is_flipped = video[0, 0, 0, 0] > video[0, 0, -1, 0]
        assert inputs["motion"].tolist() == [[-1 if is_flipped else 1, 1]]


def test_action_model_trains_with_inputs(tmp_path):
    write_action_dataset(tmp_path, recordings=4, clips=1)
    for video in tmp_path.rglob("*.mp4"):
        xy = np.full((len(glc.video.probe(video)), 2), 0.5)
        np.save(video.with_suffix(".mask.npy"), draw_masks(xy))
        np.save(video.with_suffix(".motion.npy"), xy)
    overrides = ["PLUGINS", f"[{PLUGIN}]", "MODEL.MODEL_NAME", "mask_action"]
    cfg = make_action_config(tmp_path, "unused", *overrides, "DATA.INPUTS", "[mask,motion]")
    cfg.AUG.NUM_SAMPLE = 2
    dataset = glc.build_dataset(cfg, "train")
    batch = default_collate([dataset[0, index] for index in range(3)])
    assert batch.inputs["mask"].shape == batch.frames.shape[:-1]
    model = glc.build_model(cfg)
    model.loss(batch).sum().backward()
    assert (model.classifier.weight.grad.abs().sum(0) > 0).all()
    [test_clip] = glc.build_dataset(cfg, "test").clips
    model.classifier.bias.data[test_clip.action] = 100
    assert glc.evaluate(model)["top1"] > 0
