"""Every name that the manual and changelog of release 0.2.0 show must keep working.

The list in fixtures/public_names_0.2.0.json is frozen: never edit it to make a test pass. Stored
keys, tensor names and MODEL.ARGS names are covered by test_stored_formats.py.
"""

import ast
import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import glc
from glc.cli import main
from tests.helpers.common import ROOT

FIXTURES = Path(__file__).parents[1] / "fixtures"
PUBLIC = json.loads((FIXTURES / "public_names_0.2.0.json").read_text())
VIDEO = Path("study/test/P5/a/video.mp4")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Change to a copy of the version 2 fixtures, which have a study and a trained run."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v2", tmp_path / "copy"))


# Python


@pytest.mark.parametrize("name", PUBLIC["modules"])
def test_module_imports(name):
    assert import_module(name).__name__ == name


@pytest.mark.parametrize("name", PUBLIC["names"])
def test_name_resolves(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", PUBLIC["calls"])
def test_callable_accepts_documented_arguments(name):
    call = PUBLIC["calls"][name]
    signature = inspect.signature(pkgutil.resolve_name(name))
    signature.bind(*[None] * call["positional"], **dict.fromkeys(call["keywords"]))
    assert set(call["keywords"]) <= signature.parameters.keys()  # **kwargs would bind anything


def test_submodules_do_not_shadow_public_functions():
    """Importing a submodule `glc.train` would replace the function of that name."""
    submodules = {module.name for module in pkgutil.iter_modules(glc.__path__)}
    functions = {name.removeprefix("glc.") for name in PUBLIC["calls"]}
    assert "models" in submodules
    assert not submodules & functions


def test_video_and_metrics_resolve_after_importing_only_glc():
    script = "import glc; glc.video.probe; glc.metrics.THRESHOLDS"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=300)


def test_objects_have_documented_attributes(workspace):
    model = glc.load("run")
    frame = next(iter(glc.video.stream_frames(VIDEO)))
    dataset = glc.build_dataset(model.cfg, "train")
    objects = {
        "model": model,
        "prediction": glc.predict(model, VIDEO, heatmaps=True),
        "estimate": glc.GazeStream(model, fps=24)(frame),
        "dataset": dataset,
        "sample": dataset[0, 0],
        "recording": glc.read_recordings("study")[0],
        "video": glc.video.probe(VIDEO),
    }
    for owner, names in PUBLIC["attributes"].items():
        for name in names:
            assert attrgetter(name)(objects[owner]) is not None, f"{owner}.{name}"
    assert "ClipDataset" in [base.__name__ for base in type(dataset).__mro__]


class HookRecorder(glc.GazeModel):
    """A model that overrides every documented hook, and records the arguments of each call."""

    causal = True

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.rate_factors = {"frozen": 0}
        self.frozen = torch.nn.Conv2d(3, 3, 1)
        self.head = torch.nn.Conv2d(3, 1, 4, stride=4)

    def download_trunk(self):
        self.calls["download_trunk"] = None
        return {"weight": torch.ones(3, 3, 1, 1), "bias": torch.zeros(3)}

    def import_trunk(self, tensors):
        self.calls["import_trunk"] = tensors
        self.frozen.load_state_dict(tensors)
        return "2 tensors loaded"

    def training_set(self, dataset):
        self.calls["training_set"] = dataset
        return dataset

    def begin_epoch(self, epoch):
        self.calls["begin_epoch"] = epoch

    def loss(self, batch):
        self.calls["loss"] = batch
        return {"corner_loss": -self(batch.video)[:, 0, 0, 0]}

    def fit(self, dataset):
        self.calls["fit"] = dataset

    def predict_windows(self, video, windows):
        self.calls["predict_windows"] = windows
        return self(video)

    def encode_frames(self, frames):
        self.calls["encode_frames"] = frames
        return self.head(self.frozen(frames / 255))[:, 0]

    def from_encoded(self, encoded):
        self.calls["from_encoded"] = encoded
        return encoded.flatten(2).log_softmax(2).view(encoded.shape)

    def forward(self, video):
        frames = video.transpose(1, 2).flatten(0, 1)
        logits = self.head(self.frozen(frames / 255)).unflatten(0, (len(video), -1))[:, :, 0]
        return logits.flatten(2).log_softmax(2).view(logits.shape)


def test_model_hooks_are_called(workspace):
    calls = {}
    glc.register_model("hook_recorder")(lambda cfg: HookRecorder(calls))
    overrides = ["MODEL.MODEL_NAME", "hook_recorder", "TRAIN.CHECKPOINT_FILE_PATH", "pretrained"]
    overrides += ["OUTPUT_DIR", "hooks", "PLUGINS", []]
    cfg = glc.load_config("fine_tuning/config.yaml", overrides)
    model = glc.load(glc.train(cfg))
    glc.test(cfg)
    frames = list(glc.video.stream_frames(VIDEO))
    prediction = glc.predict(model, frames, fps=24, heatmaps=True)
    assert set(calls) == set(PUBLIC["hooks"])

    assert model.frozen.weight.eq(1).all()  # `rate_factors` set its learning rate to zero
    assert "corner_loss" in Path("hooks/log.jsonl").read_text()
    assert calls["from_encoded"].shape[1] == cfg.DATA.NUM_FRAMES
    assert len(prediction.heatmaps) == len(frames)
    window = calls["predict_windows"][0]
    assert type(window).__name__ == "Window"
    for name in PUBLIC["window_attributes"]:
        assert getattr(window, name) is not None, name

    dataset = glc.build_dataset(cfg, "test")
    torch.testing.assert_close(dataset.sample(0, window).video, dataset[0].video)
    augmented = dataset.augmented(0, window, np.random.default_rng(0))
    assert augmented.video.shape == dataset[0].video.shape


def test_weights_name_gbvs_loads_without_download():
    assert glc.load("gbvs").cfg.MODEL.MODEL_NAME == "gbvs"


# Commands and environment variables


@pytest.mark.parametrize("command", PUBLIC["commands"])
def test_command_line_parses(command, capsys):
    """An unknown flag stops the command before it runs, and must be the only parsing error."""
    argv = command.split()
    with pytest.raises(SystemExit):
        main([*argv, "--unknown-flag"])
    assert capsys.readouterr().err.endswith("unrecognized arguments: --unknown-flag\n")

    with pytest.raises(SystemExit):  # argparse would also accept the prefix of a renamed flag
        main([argv[0], "--help"])
    flags = {argument for argument in argv if argument.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("script", PUBLIC["scripts"])
def test_script_lists_documented_arguments(script):
    # The project need not be installed, so `python tools/...` would not find the package.
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *script.split(), "--help"]
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=300)
    assert set(PUBLIC["scripts"][script]) <= set(re.findall(r"[\w-]+", output))


def test_run_command_accepts_enable_keys(workspace):
    command = ["run", "--cfg", "run/config.yaml", "OUTPUT_DIR", "new"]
    main([*command, "TRAIN.ENABLE", "True", "TEST.ENABLE", "False"])
    assert Path("new/model.safetensors").exists()
    assert not Path("new/metrics.json").exists()
    main([*command, "TRAIN.ENABLE", "False", "TEST.ENABLE", "True"])
    assert Path("new/metrics.json").exists()


def test_live_command_prints_documented_keys(workspace, capsys):
    main(["live", str(VIDEO), "--weights", "models/live_frozen.safetensors"])
    record = json.loads(capsys.readouterr().out.splitlines()[0])
    assert record.keys() >= {"frame", "time_s", "x", "y", "confidence", "delay_s"}


def test_makefile_has_documented_targets():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(PUBLIC["make_targets"]) <= set(targets)


@pytest.mark.parametrize(("name", "directory"), PUBLIC["environment_variables"].items())
def test_environment_variable_is_a_string_constant_in_source(name, directory):
    paths = [path for path in (ROOT / directory).rglob("*.py") if name in path.read_text()]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    assert any(isinstance(node, ast.Constant) and node.value == name for node in nodes)


# Configs


@pytest.mark.parametrize("name", PUBLIC["config_files"])
def test_built_in_config_loads_from_any_directory(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert glc.load_config(name) == glc.load_config(ROOT / "configs" / name)


def test_config_keys_have_their_0_2_0_defaults(tmp_path):
    (tmp_path / "defaults.yaml").write_text("TASK: gaze\n")
    cfg = glc.load_config(tmp_path / "defaults.yaml")
    assert {key: attrgetter(key)(cfg) for key in PUBLIC["config_keys"]} == PUBLIC["config_keys"]


def test_config_keys_can_be_overridden():
    overrides = [item for pair in PUBLIC["config_keys"].items() for item in pair]
    cfg = glc.load_config("demo.yaml", overrides)
    assert {key: attrgetter(key)(cfg) for key in PUBLIC["config_keys"]} == PUBLIC["config_keys"]


@pytest.mark.parametrize("key", PUBLIC["config_choices"])
def test_config_key_accepts_documented_choices(key):
    for choice in PUBLIC["config_choices"][key]:
        cfg = glc.load_config("egtea/mvit_d.yaml", [key, choice])
        assert attrgetter(key)(cfg) == choice


def test_config_file_accepts_base_key(tmp_path):
    (tmp_path / "derived.yaml").write_text("_BASE_: demo.yaml\n")
    assert glc.load_config(tmp_path / "derived.yaml") == glc.load_config("demo.yaml")


def test_invalid_config_value_suppresses_errors_that_depend_on_it():
    """The default crop size, which replaces the invalid one, exceeds the demo's jitter scales."""
    with pytest.raises(glc.GlcError, match=r"DATA\.TRAIN_JITTER_SCALES"):
        glc.load_config("demo.yaml", ["DATA.TEST_CROP_SIZE", 256])
    with pytest.raises(glc.GlcError, match=r"DATA\.TEST_CROP_SIZE") as error:
        glc.load_config("demo.yaml", ["DATA.TEST_CROP_SIZE", "large"])
    assert "DATA.TRAIN_JITTER_SCALES" not in str(error.value)


def test_lr_factors_accept_documented_parameter_groups(workspace):
    overrides = ["OUTPUT_DIR", "new", "SOLVER.MAX_EPOCH", 1]
    for name in PUBLIC["parameter_groups"]:
        overrides += [f"SOLVER.LR_FACTORS.{name}", 0.1]
    model = glc.load(glc.train(glc.load_config("run/config.yaml", overrides)))
    assert set(PUBLIC["parameter_groups"]) <= model.cfg.SOLVER.LR_FACTORS.keys()


@pytest.mark.parametrize("name", PUBLIC["split_files"])
def test_split_file_exists(name):
    assert yaml.safe_load((ROOT / "data_splits" / f"{name}.yaml").read_text())


@pytest.mark.parametrize("name", PUBLIC["dataset_names"])
def test_dataset_name_selects_a_reader(name, tmp_path):
    """A registered reader reports the empty directory. An unknown name fails before that."""
    cfg = glc.load_config("demo.yaml", ["DATA.DATASET", name, "DATA.PATH_PREFIX", tmp_path])
    with pytest.raises(glc.GlcError, match=re.escape(str(tmp_path))):
        glc.build_dataset(cfg, "test")


@pytest.mark.parametrize(
    ("columns", "step"),
    [
        ("time: clock, time_unit: s, unit: px, origin: top_left", 1 / 24),
        ("time: clock, time_unit: ms, unit: px, origin: bottom_left", 1e3 / 24),
        ("time: clock, time_unit: us, unit: fraction", 1e6 / 24),
        ("time: clock, time_unit: ns", 1e9 / 24),
        ("frame: clock", 1),
    ],
)
def test_recording_yaml_accepts_documented_keys(tmp_path, columns, step):
    shutil.copy(FIXTURES / "v2" / VIDEO, tmp_path)
    position = "16\t24" if "px" in columns else "0.25\t0.5"  # in a frame of 64 x 48
    rows = [f"{index * step:.4f}\t{position}\n" for index in range(18)]
    (tmp_path / "export.tsv").write_text("clock\tgaze_x\tgaze_y\n" + "".join(rows))
    (tmp_path / "recording.yaml").write_text(
        "participant: P03\noffset_s: 0\nfield_of_view_deg: 95\nmarker_is_real: true\n"
        f"gaze: {{file: export.tsv, x: gaze_x, y: gaze_y, {columns}}}\n"
    )
    (recording,) = glc.read_recordings(tmp_path)
    assert recording.participant == "P03"
    np.testing.assert_allclose(recording.gaze.xy, [[0.25, 0.5]] * 18)
