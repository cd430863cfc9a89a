"""Which edits to a user's code change the hash that stored work is compared by."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest

from glc.config import Config, hash_plugins
from glc.config.loader import import_plugin
from tests.helpers.common import make_tiny_config

SCRIPT = """
import glc

WIDTH = 4

class Network(glc.GazeModel):
    def get_width(self):
        return WIDTH

@glc.register_model("scripted")
def build_network(cfg):
    return Network(cfg)

cfg = {"RNG_SEED": 0}
"""


def test_hash_plugins_depends_only_on_source_code(tmp_path, monkeypatch):
    def hash_names(*names):
        return hash_plugins(Config(PLUGINS=list(names)))

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_package").mkdir()
    for name, text in {"a": "A = 1", "copy_of_a": "A = 1", "my_package/__init__": "B = 1"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    original_hash = hash_names("a.py", "my_package")
    assert hash_names("my_package", "copy_of_a", "a.py") == original_hash
    assert hash_names("a.py") != original_hash
    (tmp_path / "my_package/layers.py").write_text("C = 1")
    assert hash_names("a.py", "my_package") != original_hash
    assert hash_names() is None


@pytest.mark.parametrize(
    ("statement", "edited_name", "is_imported"),
    [
        ("import sibling", "sibling.py", True),
        ("def build():\n    from sibling import WIDTH", "sibling.py", True),
        ("import sibling", "blocks/norm.py", True),
        ("from blocks import attention", "blocks/__init__.py", True),
        ("from blocks import attention", "blocks/norm.py", True),
        ("from blocks import attention", "sibling.py", False),
        ("import blocks.norm, json, torch, glc", "blocks/attention.py", False),
    ],
)
def test_hash_plugins_covers_imported_local_modules(tmp_path, statement, edited_name, is_imported):
    (tmp_path / "blocks").mkdir()
    sources = {
        "plugin.py": statement,
        "sibling.py": "import blocks.attention",
        "blocks/__init__.py": "",
        "blocks/attention.py": "from . import norm",
        "blocks/norm.py": "EPSILON = 1e-6",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    cfg = Config(PLUGINS=[str(tmp_path / "plugin.py")])
    original_hash = hash_plugins(cfg)
    (tmp_path / edited_name).write_text(sources[edited_name] + "\nWIDTH = 2")
    assert (hash_plugins(cfg) != original_hash) == is_imported


def test_hash_plugins_covers_a_model_that_is_not_in_plugins(tmp_path):
    path = tmp_path / "network.py"
    path.write_text(SCRIPT.replace("scripted", "imported"))
    import_plugin(str(path))
    cfg = make_tiny_config("", "unused", "MODEL.MODEL_NAME", "imported")
    original_hash = hash_plugins(cfg)
    path.write_text(path.read_text().replace("WIDTH = 4", "WIDTH = 8"))
    import_plugin(str(path))
    assert hash_plugins(cfg) != original_hash
    assert hash_plugins(make_tiny_config()) is None


def test_hash_plugins_covers_only_the_model_in_a_script(tmp_path, monkeypatch):
    def hash_script(source):
        script = ModuleType("__main__")
        script.__file__ = str(tmp_path / "train.py")
        monkeypatch.setitem(sys.modules, "__main__", script)
        Path(script.__file__).write_text(source)
        exec(source, vars(script))
        return hash_plugins(make_tiny_config("", "unused", "MODEL.MODEL_NAME", "scripted"))

    original_hash = hash_script(SCRIPT)
    assert hash_script(SCRIPT.replace('SEED": 0', 'SEED": 1') + "print(cfg)") == original_hash
    assert hash_script(SCRIPT.replace("WIDTH = 4", "WIDTH = 8")) != original_hash


@pytest.mark.parametrize("edited_name", ["running.py", "running_helper.py"])
def test_hash_plugins_covers_running_code_until_it_is_imported_again(
    edited_name, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "running_helper", raising=False)
    (tmp_path / "running.py").write_text("import running_helper\n")
    (tmp_path / "running_helper.py").write_text("WIDTH = 1\n")
    cfg = Config(PLUGINS=[str(tmp_path / "running.py")])
    original_hash = hash_plugins(cfg)
    import_plugin(cfg.PLUGINS[0])
    with (tmp_path / edited_name).open("a") as file:
        file.write("DEPTH = 2\n")
    assert hash_plugins(cfg) == original_hash
    importlib.reload(sys.modules["running_helper"])
    import_plugin(cfg.PLUGINS[0])
    assert hash_plugins(cfg) != original_hash


@pytest.mark.parametrize(
    ("decorator", "overrides"),
    [
        ("register_loss", ["MODEL.EXTRA_LOSSES.hashed", 1]),
        ("register_fusion", ["LIVE.FUSION", "hashed"]),
    ],
)
def test_hash_plugins_covers_entries_of_every_selecting_key(decorator, overrides, tmp_path):
    path = tmp_path / "component.py"
    path.write_text(f"import glc\nglc.{decorator}('hashed')(lambda *arguments: None)")
    import_plugin(str(path))
    assert hash_plugins(make_tiny_config()) is None
    assert hash_plugins(make_tiny_config("", "unused", *overrides)) is not None
