"""The schema's field metadata and path properties."""

import glc
from glc.config import dump_config
from glc.config.schema import FIELDS


def test_schema_describes_every_key_in_one_sentence():
    for key, field in FIELDS.items():
        description = field.metadata["doc"]
        assert description[0].isupper() and description.endswith("."), key
        assert ". " not in description, key


def test_path_properties_expand_the_home_directory_but_store_the_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    overrides = ["OUTPUT_DIR", "~/run", "DATA.PATH_PREFIX", "~/data", "DATA.PACK_DIR", "~/pack"]
    cfg = glc.load_config("demo.yaml", overrides)
    assert cfg.output_directory == tmp_path / "run"
    assert cfg.DATA.root_directory == tmp_path / "data"
    assert cfg.DATA.pack_directory == tmp_path / "pack"
    assert dump_config(cfg).count(": ~/") == 3
