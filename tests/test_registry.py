"""Registering models and dataset readers from plugins."""

import subprocess
import sys

import pytest
import torch

import glc
from glc.cli import main
from tests.helpers import toy_model
from tests.helpers.common import ROOT, make_tiny_config

NAME_CONFLICT_SCRIPT = """
import glc
for register, name in [
    (glc.register_model, "Center_Prior"), (glc.register_model, "simplegaze"),
    (glc.register_model, "glc"), (glc.register_dataset, "egtea"),
]:
    try:
        register(name)(print)
    except glc.GlcError as error:
        print(error)
"""


def test_register_rejects_a_builtin_name_before_its_module_is_imported():
    command = [sys.executable, "-c", NAME_CONFLICT_SCRIPT]
    assert subprocess.check_output(command, cwd=ROOT, text=True).count("it is a built-in") == 4


def test_register_rejects_a_builtin_name_after_its_module_is_imported(tmp_path):
    glc.build_model(make_tiny_config())
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text("import glc\nglc.register_model('glc')(print)")
    with pytest.raises(glc.GlcError, match=r"'glc': it is a built-in MODEL\.MODEL_NAME"):
        make_tiny_config("", "unused", "PLUGINS", f"[{plugin_path}]")
    assert isinstance(glc.build_model(make_tiny_config()), glc.GazeModel)


def test_register_allows_importing_a_plugin_twice():
    for _ in range(2):
        model = glc.build_model(make_tiny_config("", "unused", *toy_model.OVERRIDES))
        assert type(model).__name__ == "Toy"


def test_unknown_model_error_suggests_the_plugin_option(recordings, tmp_path):
    model = glc.build_model(make_tiny_config())
    model.cfg.MODEL.MODEL_NAME = "unregistered"
    weights_path = tmp_path / "model.safetensors"
    glc.save_weights(weights_path, model)
    with pytest.raises(SystemExit, match="--plugin FILE") as caught:
        main(["predict", str(recordings), "--weights", str(weights_path), "--out", str(tmp_path)])
    assert "PLUGINS" not in str(caught.value)  # `glc predict` takes no config
    assert "Did you mean" not in str(caught.value)


PICKLED_PLUGIN = """
import glc, torch

class Scaled(glc.GazeModel):
    def __init__(self, cfg):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor({scale}))

glc.register_model("scaled")(Scaled)
"""


def build_plugin_model(path):
    overrides = ["PLUGINS", [str(path)], "MODEL.MODEL_NAME", "scaled"]
    return glc.build_model(make_tiny_config("", "unused", *overrides))


def test_plugin_model_survives_torch_save_after_another_import(tmp_path):
    path = tmp_path / "my.plugin.py"
    path.write_text(PICKLED_PLUGIN.format(scale=3.0))
    model = build_plugin_model(path)
    build_plugin_model(path)
    torch.save(model, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    assert type(loaded) is type(model)
    assert loaded.scale == 3
    assert loaded.cfg == model.cfg


def test_import_plugin_uses_the_latest_file_and_source(tmp_path):
    first, second = tmp_path / "plugin.py", tmp_path / "other/plugin.py"
    second.parent.mkdir()
    first.write_text(PICKLED_PLUGIN.format(scale=1.0))
    second.write_text(PICKLED_PLUGIN.format(scale=2.0))
    assert [build_plugin_model(path).scale for path in (first, second, first)] == [1, 2, 1]
    first.write_text(PICKLED_PLUGIN.format(scale=4.0))
    assert build_plugin_model(first).scale == 4
