"""Files written by released versions must keep opening. Never regenerate a fixture: add one.

These tests use only the public API and the CLI, so they hold across internal renames.
"""

import hashlib
import json
import os
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
import yaml

import glc
from glc.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARCHITECTURES = json.loads((FIXTURES / "v2/architectures.json").read_text())
STORED_ROOT = "/data"  # the fixture directory, in the formats that store absolute paths
TOLERANCE = 1e-3  # float32 kernels differ between processors
# Values that depend on the environment or on rounding, or that are prose. Their keys are compared.
VOLATILE_KEYS = {"versions", "commit", "folder", "f1_interval_note", "reason", "shard_sizes"}
# The config keys that are hashed into the name of a result directory, in order.
RESULT_NAME_KEYS = [
    "DATA.NUM_FRAMES",
    "DATA.SAMPLING_RATE",
    "DATA.TARGET_FPS",
    "DATA.FORECAST",
    "DATA.FRAMING",
    "DATA.TRAIN_JITTER_SCALES",
    "DATA.TEST_CROP_SIZE",
    "DATA.LABEL_LAG",
    "DATA.FOLDS",
    "DATA.FOLD",
    "MODEL.MODEL_NAME",
    "MODEL.ARGS",
    "MODEL.TEMPERATURE",
    "TEST.PROTOCOL",
    "TEST.NUM_ENSEMBLE_VIEWS",
]


@pytest.fixture(params=["v1", "v2"])
def stored_config(request, tmp_path, monkeypatch):
    """The config of a finished run. The working directory is a copy of its fixtures."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "copy"))
    return glc.load_config("run/config.yaml")


@pytest.fixture
def version_2(tmp_path, monkeypatch):
    """Change to a copy of the version 2 fixtures, with an empty cache."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v2", tmp_path / "copy"))
    monkeypatch.setenv("GLC_CACHE", str(tmp_path / "cache"))


def run_command(command):
    main(command.split())


def read_json(path):
    return json.loads(Path(path).read_text())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_header(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["glc"])


def find_one(directory, pattern):
    (path,) = Path(directory).glob(pattern)
    return path


def get_modification_times(directory, pattern):
    return {path: path.stat().st_mtime_ns for path in Path(directory).glob(pattern)}


def assert_json_contains(actual, expected, path="", compare_floats=True):
    """Every key of `expected` is in `actual` with the same value. New keys are allowed."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}/{key} is missing"
            if key not in VOLATILE_KEYS:
                assert_json_contains(actual[key], value, f"{path}/{key}", compare_floats)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_json_contains(actual[index], value, f"{path}/{index}", compare_floats)
    elif isinstance(expected, float) and not compare_floats:
        assert isinstance(actual, float), path
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE), path
    else:
        assert actual == expected, path


def assert_npz_contains(actual_path, expected_path):
    with np.load(actual_path) as actual, np.load(expected_path) as expected:
        for name, array in expected.items():
            if array.dtype.kind == "f":
                np.testing.assert_allclose(actual[name], array, TOLERANCE, TOLERANCE, strict=True)
            else:
                np.testing.assert_array_equal(actual[name], array, strict=True)


def assert_csv_contains(actual_path, expected_path, tolerance=TOLERANCE):
    expected = pd.read_csv(expected_path)
    actual = pd.read_csv(actual_path)[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, rtol=TOLERANCE, atol=tolerance)


def compute_result_hash(directory):
    """The hash in a result directory's name, from its files.

    It covers the bytes of `sums`, which differ between processors, so a repeated test cannot be
    required to give the stored name itself.
    """
    metrics = read_json(directory / "metrics.json")
    cfg = glc.load_config(directory / "config.yaml")
    metric_keys = ["weights_checksum", "labels_checksum", "threshold", "threshold_held_out"]
    fields = [metrics.get(key) for key in metric_keys]
    fields.append({key: attrgetter(key)(cfg) for key in RESULT_NAME_KEYS})
    fields += [cfg.DATA.PATH_PREFIX, cfg.DATA.PACK_DIR]
    with np.load(directory / "sums.npz") as file:
        return hashlib.sha256(repr(fields).encode() + file["sums"].tobytes()).hexdigest()[:10]


def assert_result_reproduced(run_directory, kind):
    actual = find_one(run_directory, f"results/{kind}-*")
    expected = find_one(FIXTURES / "v2" / run_directory, f"results/{kind}-*")
    for directory in (expected, actual):
        assert directory.name == f"{kind}-{compute_result_hash(directory)}"
    metrics = read_json(actual / "metrics.json")
    assert metrics["folder"] == f"results/{actual.name}"
    assert_json_contains(metrics, read_json(expected / "metrics.json") | {"version": 3})
    assert_json_contains(
        yaml.safe_load((actual / "config.yaml").read_text()),
        yaml.safe_load((expected / "config.yaml").read_text()),
    )
    assert_npz_contains(actual / "sums.npz", expected / "sums.npz")
    for path in expected.glob("*.csv"):
        assert_csv_contains(actual / path.name, path)


# Every version


def test_weights_and_pack_give_stored_metrics(stored_config):
    expected = read_json(find_one("run", "results/paper-*/metrics.json"))
    actual = glc.test(stored_config)
    for name in ("f1_full", "aae", "nss", "log2_likelihood", "frames", "weights_checksum"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-3), name


def test_checkpoint_resumes_to_stored_weights(stored_config):
    expected = glc.load("run/model.safetensors").decoder.classifier.weight
    initial = glc.load(find_one("run", "checkpoints/*")).decoder.classifier.weight
    Path("run/model.safetensors").unlink()
    actual = glc.load(glc.train(stored_config)).decoder.classifier.weight
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (initial - expected).abs().max() > 1e-3


def test_results_open_in_table(stored_config):
    result = find_one("run", "results/paper-*")
    run_command(f"table --compare {result} --out table.csv")
    table = pd.read_csv("table.csv").rename(columns=str.lower)
    assert table["f1"].item() == pytest.approx(
        100 * read_json(result / "metrics.json")["f1"], abs=0.05
    )


def test_pack_of_newer_version_is_rejected(stored_config):
    Path("pack/pack.json").write_text(json.dumps(read_json("pack/pack.json") | {"version": 99}))
    with pytest.raises(glc.GlcError, match="newer"):
        glc.build_dataset(stored_config, "test")


# Weights, checkpoints and runs


@pytest.mark.parametrize(
    "path",
    [
        "run/model.safetensors",
        "action/model.safetensors",
        "models/i3d.safetensors",
        "models/live_frozen.safetensors",
        "models/live_lora.safetensors",
    ],
)
def test_weights_give_stored_outputs(version_2, path):
    model = glc.load(path)
    torch.testing.assert_close(
        dict(model.state_dict()), safetensors.torch.load_file(path), atol=0, rtol=0
    )
    with np.load("outputs.npz") as outputs, torch.no_grad():
        frames = torch.from_numpy(outputs["frames"][: model.cfg.DATA.NUM_FRAMES])
        actual = model(frames.permute(3, 0, 1, 2)[None])
        np.testing.assert_allclose(actual.numpy(), outputs[path], rtol=0, atol=TOLERANCE)

    glc.save_weights("saved.safetensors", model)
    assert read_header("saved.safetensors")["version"] == 3
    for key in ("checksum", "config"):
        assert_json_contains(read_header("saved.safetensors")[key], read_header(path)[key], key)


def test_resumed_run_restores_optimizer_state(version_2):
    """The remaining steps depend on each parameter's Adam moments and on SOLVER.LR_FACTORS."""
    expected = safetensors.torch.load_file("run/model.safetensors")
    initial = safetensors.torch.load_file(find_one("run", "checkpoints/*"))
    Path("run/model.safetensors").unlink()
    run_command("train --cfg run/config.yaml")
    actual = safetensors.torch.load_file("run/model.safetensors")
    # OpenCV rounds augmented pixels differently between processors, and Adam amplifies that
    # where a gradient is near zero. So each weight's error is relative to its whole update.
    errors = {
        name: float((actual[name] - tensor).norm() / (tensor - initial[name]).norm())
        for name, tensor in expected.items()
        if tensor.ndim > 1
    }
    assert max(errors.values()) < 0.1, errors


def test_resumed_run_writes_stored_keys(version_2):
    stored_run = FIXTURES / "v2/run"
    Path("run/model.safetensors").unlink()
    run_command("train --cfg run/config.yaml")

    expected = read_header(stored_run / "model.safetensors")
    actual = read_header("run/model.safetensors")
    assert actual.keys() >= expected.keys()
    assert_json_contains(actual["notes"], expected["notes"], compare_floats=False)

    stored_checkpoint = find_one(stored_run, "checkpoints/*")
    checkpoint = "run/checkpoints/step_000000004.safetensors"
    assert read_header(checkpoint)["notes"].keys() >= read_header(stored_checkpoint)["notes"].keys()
    expected_tensors = safetensors.torch.load_file(stored_checkpoint)
    assert safetensors.torch.load_file(checkpoint).keys() == expected_tensors.keys()

    (stored_start,) = read_json(stored_run / "run.json")["starts"]
    expected = {"version": 1, "starts": [stored_start, stored_start | {"step": 2}]}
    assert_json_contains(read_json("run/run.json"), expected)

    stored_records = read_json_lines(stored_run / "log.jsonl")
    assert_json_contains(read_json_lines("run/log.jsonl"), stored_records, compare_floats=False)


def test_fine_tuning_reproduces_weights_and_plugin_checksums(version_2):
    run_command("train --cfg fine_tuning/config.yaml OUTPUT_DIR repeated")
    actual = read_header("repeated/model.safetensors")["notes"]
    expected = read_header("fine_tuning/model.safetensors")["notes"]
    full_hash = hashlib.sha256(Path("run/model.safetensors").read_bytes()).hexdigest()
    assert actual["start_checksum"] == f"{expected['start_checksum']}:{full_hash}"
    for key in ("plugins_checksum", "labels_checksum", "training_clips"):
        assert actual[key] == expected[key], key


def test_finished_run_is_not_trained_again(version_2):
    expected = get_modification_times("fine_tuning", "*.safetensors")
    run_command("train --cfg fine_tuning/config.yaml")
    assert get_modification_times("fine_tuning", "*.safetensors") == expected


def test_feature_cache_file_names_are_stable(version_2):
    """The names depend on each video's path and ctime, so they cannot be stored as fixtures."""
    weights = "models/live_frozen.safetensors"
    Path("live.yaml").write_text(yaml.safe_dump(read_header(weights)["config"], sort_keys=False))
    run_command(f"train --cfg live.yaml TRAIN.CHECKPOINT_FILE_PATH {weights} SOLVER.MAX_EPOCH 1")

    video = Path("study/train/P1/a/video.mp4").resolve()
    status = video.stat()
    key = (
        "(1, 'test_vit', {'num_classes': 0, 'img_size': 32, 'patch_size': 8, 'depth': 1, "
        "'embed_dim': 16}, 'dc6d9baf')"
        f"(('{video}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}', '', 0), "
        "[0, 4, 7, 11, 15], "
        "View(scaled=(32, 32), left=0, top=0, crop=32, flip=False, exact=True), 2)"
    )
    name = hashlib.sha256(key.encode()).hexdigest()[:32]
    assert Path(os.environ["GLC_CACHE"], "features", f"{name}.npy").is_file()


# Tensor names and MODEL.ARGS of the full-size models


def get_tensor_shapes(cfg):
    with torch.device("meta"):
        state_dict = glc.build_model(cfg).state_dict()
    return {name: "x".join(map(str, tensor.shape)) for name, tensor in state_dict.items()}


@pytest.mark.parametrize(
    ("config_name", "expected"),
    [
        pytest.param(name, entry["tensors"], id=name)
        for entry in ARCHITECTURES["state_dicts"]
        for name in entry["configs"]
    ],
)
def test_model_has_stored_tensor_names_and_shapes(config_name, expected):
    assert get_tensor_shapes(glc.load_config(config_name)) == expected


@pytest.mark.parametrize("model_name", ARCHITECTURES["model_args"])
def test_baseline_accepts_stored_model_args(model_name, tmp_path):
    overrides = ["MODEL.MODEL_NAME", model_name]
    for name, default in ARCHITECTURES["model_args"][model_name].items():
        is_directory = name in ("folder", "masks")
        overrides += [f"MODEL.ARGS.{name}", str(tmp_path) if is_directory else default]
    with torch.device("meta"):
        glc.build_model(glc.load_config("egtea/glc.yaml", overrides))
    with pytest.raises(glc.GlcError, match="unknown_argument"):
        glc.build_model(
            glc.load_config("egtea/glc.yaml", [*overrides, "MODEL.ARGS.unknown_argument", 1])
        )


# Packs and dataset checks

PACK_OPTIONS = {
    "pack": "--cfg run/config.yaml TEST.PROTOCOL dense",
    "action_pack": "--cfg action/config.yaml",
    "egtea_pack": "--cfg run/config.yaml DATA.DATASET egtea DATA.PATH_PREFIX egtea",
}


@pytest.mark.parametrize("name", PACK_OPTIONS)
def test_packing_reproduces_stored_metadata(version_2, name):
    run_command(f"pack {PACK_OPTIONS[name]} DATA.PACK_DIR repacked")
    assert_json_contains(read_json("repacked/pack.json"), read_json(f"{name}/pack.json"))
    assert_npz_contains("repacked/labels.npz", f"{name}/labels.npz")
    actual = np.load("repacked/index.npy")
    expected = np.load(f"{name}/index.npy")
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual["size"] > 0, expected["size"] > 0)
    with np.load("repacked/frames-0000.npz") as actual:
        assert set(actual.files) >= {"entries", "faults", "size"}


@pytest.mark.parametrize("has_source", [True, False])
def test_pack_with_skipped_clip_opens(version_2, has_source):
    if not has_source:
        shutil.rmtree("egtea")
    overrides = ["DATA.DATASET", "egtea", "DATA.PATH_PREFIX", "egtea"]
    cfg = glc.load_config("run/config.yaml", [*overrides, "DATA.PACK_DIR", "egtea_pack"])
    dataset = glc.build_dataset(cfg, "train")
    assert len(read_json("egtea_pack/pack.json")["skipped"]["train"]) == 1
    assert len(dataset) == 1
    assert dataset[0, 0].video.shape == (3, 4, 32, 32)


def test_pack_is_compared_with_its_source(version_2):
    cfg = glc.load_config("run/config.yaml")
    assert len(glc.build_dataset(cfg, "test")) == 2
    shutil.copyfile("study/val/P4/a/video.mp4", "study/test/P5/a/video.mp4")
    with pytest.raises(glc.GlcError, match=r"DATA\.PACK_DIR"):
        glc.build_dataset(cfg, "test")


def test_pack_without_source_gives_stored_cameras_and_checksums(version_2):
    shutil.rmtree("study")
    expected = read_json("run/metrics.json")
    actual = glc.test(glc.load_config("run/config.yaml"))
    for key in ("split_checksum", "labels_checksum", "videos_checksum", "error_degrees"):
        assert_json_contains(actual[key], expected[key], key)


def test_check_reproduces_stored_report(version_2):
    run_command("check --cfg fine_tuning/config.yaml OUTPUT_DIR repeated")
    assert_json_contains(read_json("repeated/check.json"), read_json("check/check.json"))


# Results


@pytest.mark.parametrize(
    ("run_directory", "kind", "overrides"),
    [
        ("run", "paper", ""),
        ("run", "dense", "TEST.PROTOCOL dense MODEL.TEMPERATURE 1"),
        ("action", "paper", ""),
    ],
)
def test_testing_reproduces_stored_result(version_2, run_directory, kind, overrides):
    shutil.rmtree(f"{run_directory}/results")
    run_command(f"test --cfg {run_directory}/config.yaml {overrides}")
    assert_result_reproduced(run_directory, kind)


def test_crossval_pools_stored_folds_without_repeating_them(version_2):
    stored_config = find_one(FIXTURES / "v2/crossval", "results/*/config.yaml")
    shutil.rmtree("crossval/results")
    shutil.rmtree("crossval/center_prior")
    patterns = ["fold_*/*.safetensors", "fold_*/metrics.json", "fold_*/results/*/*"]
    expected = [get_modification_times("crossval", pattern) for pattern in patterns]
    run_command(f"crossval --cfg {stored_config}")
    assert [get_modification_times("crossval", pattern) for pattern in patterns] == expected
    assert_result_reproduced("crossval", "crossval")
    assert_result_reproduced("crossval/center_prior", "crossval")


@pytest.mark.parametrize(
    ("pattern", "column"),
    [
        ("run/results/dense-*", "f1"),
        ("action/results/paper-*", "top5"),
        ("crossval/results/crossval-*", "f1"),
    ],
)
def test_table_shows_stored_result(version_2, pattern, column):
    result = find_one(".", pattern)
    run_command(f"table --compare {result} --out table.csv")
    table = pd.read_csv("table.csv").rename(columns=str.lower)
    expected = 100 * read_json(result / "metrics.json")[column]
    assert table[column][0] == pytest.approx(expected, abs=0.05)


# Predictions and ONNX files

PREDICT = "predict study/test/P5/a/video.mp4 --weights run --overlay --fixations --heatmaps"


def relocate_prediction():
    """Restore what Git does not keep: the video's absolute path and its modification time."""
    path = Path("predictions/video.glc.json")
    path.write_text(path.read_text().replace(STORED_ROOT, os.getcwd()))
    record = read_json(path)
    modified_ns = int(record["files"][".csv"]["made_from"]["video"].rpartition(":")[2])
    os.utime(record["video"], ns=(modified_ns, modified_ns))
    return record


def test_predict_skips_stored_outputs(version_2):
    relocate_prediction()
    expected = get_modification_times("predictions", "*")
    assert len(expected) == 5
    run_command(f"{PREDICT} --out predictions")
    assert get_modification_times("predictions", "*") == expected

    run_command(f"{PREDICT} --out predictions --every 2")
    actual = get_modification_times("predictions", "*")
    assert actual.keys() == expected.keys()  # the checksums match, so nothing is kept as edited
    assert all(actual[path] != expected[path] for path in expected)


def test_predict_reproduces_stored_outputs(version_2):
    expected = relocate_prediction()
    run_command(f"{PREDICT} --out repeated")
    actual = read_json("repeated/video.glc.json")
    for suffix, entry in expected["files"].items():  # these two depend on rounding
        entry["size"] = Path(f"repeated/video{suffix}").stat().st_size
        entry["sha256"] = hashlib.sha256(Path(f"repeated/video{suffix}").read_bytes()).hexdigest()
    assert_json_contains(actual, expected | {"version": 3})

    # FFmpeg's conversion to RGB differs between processors by a few intensity levels.
    for name in ("video.csv", "video.fixations.csv"):
        assert_csv_contains(f"repeated/{name}", f"predictions/{name}", tolerance=0.25)
    np.testing.assert_allclose(
        np.load("repeated/video.heatmaps.npy"),
        np.load("predictions/video.heatmaps.npy"),
        rtol=0.05,
        strict=True,
    )


@pytest.mark.parametrize("path", ["models/glc.onnx", "models/live_frozen.onnx"])
def test_onnx_file_gives_stored_outputs(version_2, path):
    pytest.importorskip("onnxruntime")
    with np.load("outputs.npz") as outputs:
        actual = glc.predict(path, outputs["frames"], fps=24, heatmaps=True).heatmaps
        np.testing.assert_allclose(actual, outputs[path], rtol=TOLERANCE, atol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ("run", "models/glc.onnx"),
        ("models/live_frozen.safetensors --split", "models/live_frozen.onnx"),
    ],
)
def test_export_reproduces_stored_interface(version_2, arguments, path):
    onnx = pytest.importorskip("onnx")
    run_command(f"export --weights {arguments} --out exported.onnx")
    actual = onnx.load("exported.onnx")
    expected = onnx.load(path)
    for field in ("graph.input", "graph.output"):
        get_values = attrgetter(field)
        assert [(value.name, value.type) for value in get_values(actual)] == [
            (value.name, value.type) for value in get_values(expected)
        ]
    metadata = {entry.key: entry.value for entry in actual.metadata_props}
    (stored_entry,) = expected.metadata_props
    assert_json_contains(
        json.loads(metadata["glc"]), json.loads(stored_entry.value) | {"version": 3}
    )
