"""The manual's examples run, its names and links resolve, and its references are current."""

import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import cv2
import numpy as np
import pytest

import glc
from glc.cli import main, parse_arguments
from glc.cli.run import ENABLE_KEYS
from glc.config import Config, flatten_config
from glc.inference import export
from tests.helpers.common import ROOT, TINY_OVERRIDES
from tests.helpers.models import FadingAverageModel, build_randomized_live_model, write_spot_video
from tests.helpers.onnx_files import read_metadata, save_calibrated, trace_once
from tools import generate_reference

FIXTURES = ROOT / "tests/fixtures/v2"
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]
CONFIG_KEYS = list(flatten_config(Config()))
THIRD_PARTY_CONSTANTS = {
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "INTER_LINEAR",
    "OMP_NUM_THREADS",
}
DEMO_FRAME_COUNT = 36  # in each video of the `recordings` fixture
# The video of the ONNX examples.
EXAMPLE_FRAME_COUNT = 75
EXAMPLE_FPS = 25
EXAMPLE_SIZE = (160, 96)


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def read_section(page, heading):
    (section,) = re.findall(rf"^## {heading}\n(.*?)(?=^## |\Z)", read_page(page), re.M | re.S)
    return section


def remove_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.M | re.S)


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.M | re.S)


def list_code_spans(text):
    return re.findall(r"`([^`]+)`", remove_code_blocks(text))


def list_first_column_spans(text):
    """Return the code spans in the first column of each table row, without the header."""
    cells = re.findall(r"^\| (.*?) \|", text, re.M)
    return [list_code_spans(cell) for cell in cells[1:]]


def find_in_code_spans(page, pattern):
    return re.findall(pattern, "\n".join(list_code_spans(read_page(page))), re.M)


def list_commands(page):
    """Return the argv of each `glc` command that has no shell variables."""
    commands = []
    for line in "".join(list_code_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        line = re.sub(r"^python tools/(train|test)_net\.py", r"glc \1", line.strip())
        if line.startswith("glc ") and "$" not in line:
            commands.append(shlex.split(line, comments=True)[1:])
    return commands


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", remove_code_blocks(path.read_text("utf-8")), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_python_blocks(page):
    """Run a page's blocks in one namespace, and return it. A `# NAME.py` block is saved instead."""
    namespace = {}
    for block in list_code_blocks(page, "python"):
        file_comment = re.match(r"# (\w+\.py)\n", block)
        if file_comment:
            Path(file_comment[1]).write_text(block)
        else:
            exec(compile(block, page, "exec"), namespace)
    return namespace


@pytest.fixture
def demo_workspace(tiny_run, recordings, tmp_path, monkeypatch):
    """Change to a directory with tiny versions of the files that `glc demo` writes."""
    shutil.copytree(recordings, tmp_path / "runs/demo/data")
    shutil.copytree(tiny_run.OUTPUT_DIR, tmp_path / "runs/demo/glc")
    monkeypatch.chdir(tmp_path)


# Commands, links and names


@pytest.mark.parametrize("page", [page for page in PAGES if list_commands(page)])
def test_commands_parse(page):
    for argv in list_commands(page):
        arguments = parse_arguments(argv)
        assert callable(arguments.run)
        if getattr(arguments, "cfg", None) not in (None, "mixture.yaml"):  # an example writes it
            assert isinstance(glc.load_config(arguments.cfg, arguments.overrides), Config)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    text = remove_code_blocks(read_page(page))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            assert anchor in list_anchors(path)


def test_readme_links_to_every_page():
    linked_pages = set(re.findall(r"\]\((docs/[\w-]+\.md)", read_page("README.md")))
    assert linked_pages == {page for page in PAGES if page.startswith("docs/")}


@pytest.mark.parametrize("page", PAGES)
def test_python_names_resolve(page):
    for name in find_in_code_spans(page, r"(?<![\w/.])glc(?:\.\w+)+"):
        assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("page", PAGES)
def test_config_keys_exist(page):
    """A key may be written without its section."""
    known_names = {*CONFIG_KEYS, *ENABLE_KEYS, *(key.rpartition(".")[2] for key in CONFIG_KEYS)}
    names = find_in_code_spans(page, r"(?<![\w.])(?!GLC_)[A-Z]+(?:[._][A-Z][A-Z0-9]*)+\b")
    assert set(names) - THIRD_PARTY_CONSTANTS <= known_names


def test_environment_variables_occur_in_source():
    names = {name for page in PAGES for name in find_in_code_spans(page, r"\bGLC_[A-Z_]+")}
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("glc/**/*.py"))
    assert "GLC_CACHE" in names
    assert names <= set(re.findall(r'"(GLC_[A-Z_]+)"', source))


@pytest.mark.parametrize("page", PAGES)
def test_file_paths_exist(page):
    directories = "benchmarks|configs|data_splits|docs|glc|tests|tools"
    for path in find_in_code_spans(page, rf"^(?:{directories})/[\w./-]*"):
        assert (ROOT / path).exists()
    config_directories = "demo|ego4d|egoexo4d|egtea|recordings"
    for path in find_in_code_spans(page, rf"^(?:{config_directories})/[\w/]+\.yaml"):
        assert (ROOT / "configs" / path).exists()


def test_readme_code_table_names_resolve():
    entries = re.findall(r"`([\w.]+)` in \[`(glc/[\w/]+)\.py`", read_section("README.md", "Code"))
    assert entries
    for name, path in entries:
        assert callable(pkgutil.resolve_name(f"{path.replace('/', '.')}:{name}"))


def test_architecture_capabilities_are_model_members():
    rows = list_first_column_spans(read_section("docs/architecture.md", "Model capabilities"))
    names = {name for row in rows for name in row}
    assert names
    assert names <= set(dir(glc.GazeModel))


def test_architecture_packages_match_import_layers():
    pyproject = tomllib.loads(read_page("pyproject.toml"))
    layers = pyproject["tool"]["importlinter"]["contracts"][0]["layers"]
    rows = list_first_column_spans(read_section("docs/architecture.md", "Packages"))
    documented = [{Path(path).stem for path in row} for row in rows if row]
    assert documented == [set(layer.split(" | ")) for layer in layers[: len(documented)]]
    packages = {path.parent.name for path in ROOT.glob("glc/*/__init__.py")}
    assert packages <= set().union(*documented)


# Python examples


def test_examples_of_every_page_have_a_test():
    pages = [page for page in PAGES if list_code_blocks(page, "python")]
    pages.remove("docs/api-reference.md")  # its blocks are stubs
    assert {f"test_{Path(page).stem.lower()}_examples_run" for page in pages} <= globals().keys()


def test_readme_examples_run(demo_workspace):
    namespace = run_python_blocks("README.md")
    assert len(namespace["gaze"].points) == DEMO_FRAME_COUNT

    shutil.copy("runs/demo/data/test/synthetic_test_000/video.mp4", "my_video.mp4")
    main(next(argv for argv in list_commands("README.md") if "gbvs" in argv))  # needs no download
    _header, *rows = Path("runs/saliency/my_video.csv").read_text().splitlines()
    assert len(rows) == DEMO_FRAME_COUNT


def test_action_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "action", "runs/demo/action")
    for name in ("egtea", "action_pack"):  # the relative paths in that run's config
        shutil.copytree(FIXTURES / name, name)
    namespace = run_python_blocks("docs/action.md")
    assert namespace["logits"].shape == (1, namespace["model"].cfg.MODEL.NUM_CLASSES)


def test_configuration_examples_run(demo_workspace):
    namespace = run_python_blocks("docs/configuration.md")
    assert 0 <= namespace["scores"]["f1"] <= 1


@pytest.mark.slow
def test_extending_examples_run(demo_workspace):
    def read_metrics(name):
        return json.loads(Path("runs", name, "metrics.json").read_text())

    run_python_blocks("docs/extending.md")
    shutil.copytree(FIXTURES / "egtea", "egtea")
    shutil.copytree(FIXTURES / "study", "my_study")
    (mixture,) = list_code_blocks("docs/extending.md", "yaml")
    Path("mixture.yaml").write_text(mixture)
    for argv in list_commands("docs/extending.md"):
        main([*argv, *TINY_OVERRIDES] if argv[0] == "run" else argv)

    assert 0 < read_metrics("gate")["mass_near_gaze"] < 1
    assert "loss/entropy" in Path("runs/gate/log.jsonl").read_text()
    assert glc.load("runs/hands").embed_hands.weight.any()
    assert len(Path("runs/hands/gaze/video.csv").read_text().splitlines()) == 1 + DEMO_FRAME_COUNT
    assert glc.load("runs/resnet_glc").fusion.attn.heads == 8
    assert Path("runs/fixed_gaze/check_test.png").is_file()
    assert read_metrics("mixture")["sources"].keys() == {"egtea", "lab"}
    assert re.search(r"GLC &.*MViT &", Path("fusion.tex").read_text(), re.S)
    assert Path("worst.pdf").read_bytes().startswith(b"%PDF")


def test_data_examples_run(demo_workspace, capsys):
    run_python_blocks("docs/data.md")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(list(Path("runs/demo/data").glob("*/*/video.mp4")))
    assert all(line.endswith(f"({DEMO_FRAME_COUNT}, 2)") for line in lines)


def test_predicting_examples_run(demo_workspace):
    namespace = run_python_blocks("docs/predicting.md")
    assert namespace["gaze"].points.shape == (DEMO_FRAME_COUNT, 2)
    assert namespace["heads"].shape[2:] == namespace["features"].shape[2:]
    assert namespace["estimate"].time == pytest.approx((DEMO_FRAME_COUNT - 1) / 24)


def run_without_glc(code):
    """Run `code` in a subprocess that cannot import glc or torch, and return its rows of output."""
    prelude = "import sys\nsys.modules.update(glc=None, torch=None)\n"
    output = subprocess.check_output([sys.executable, "-c", prelude + code], text=True)
    return np.loadtxt(output.splitlines(), ndmin=2)


def stream_example_frames(model, times):
    """Return `GazeStream`'s estimates for the frames of my_video.mp4 at `times`."""
    capture = cv2.VideoCapture("my_video.mp4")  # its colors can differ from PyAV's by rounding
    frames = [capture.read()[1][..., ::-1] for _ in range(EXAMPLE_FRAME_COUNT)]
    interval = float(read_metadata("runs/stream.onnx")["frame_interval_s"])
    indices = np.rint(times * EXAMPLE_FPS).astype(int)
    assert len(indices) > 2 * model.cfg.DATA.NUM_FRAMES
    assert times == pytest.approx(np.arange(len(times)) * interval, abs=1 / EXAMPLE_FPS)
    stream = glc.GazeStream(model, fps=1 / interval)
    return [stream(frames[index]) for index in indices]


@pytest.fixture
def onnx_workspace(tmp_path, monkeypatch):
    """Change to a directory with my_video.mp4."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    write_spot_video("my_video.mp4", EXAMPLE_FRAME_COUNT, size=EXAMPLE_SIZE)


@pytest.mark.slow
def test_deploying_examples_run(onnx_workspace):
    window_example, stream_example, radius_example = list_code_blocks("docs/deploying.md", "python")
    save_calibrated(build_randomized_live_model(), "runs/recordings/live/model.safetensors")
    model = glc.load("runs/recordings/live")
    default_command, streaming_command = list_commands("docs/deploying.md")
    main(default_command)
    sums = run_without_glc(window_example + "print(*heatmaps.sum((2, 3))[0])")
    assert sums == pytest.approx(np.ones((1, model.cfg.DATA.NUM_FRAMES)), abs=1e-4)

    with trace_once(Path("traced")):
        main([*streaming_command, "--int8"])
        int8_rows = run_without_glc(stream_example)
        main(streaming_command)
    # The radius example continues the loop's body, and prints a second row for each frame.
    loop_body = textwrap.indent(radius_example + "print(radius_90_px, 0, 0)\n", " " * 8)
    rows, radius_rows = run_without_glc(stream_example + loop_body).reshape(-1, 2, 3).swapaxes(0, 1)

    estimates = stream_example_frames(model, rows[:, 0])
    points = np.array([estimate.point for estimate in estimates])
    assert np.ptp(points, axis=0).min() > 10
    assert rows[:, 1:] == pytest.approx(points, abs=0.01)
    assert 0 < np.median(np.linalg.norm(int8_rows[:, 1:] - points, axis=1)) < 2
    radii = [estimate.radius_90_px for estimate in estimates]
    assert radius_rows[:, 0] == pytest.approx(radii, abs=0.01)


def test_deploying_example_applies_center_crop(onnx_workspace):
    model = FadingAverageModel("DATA.FRAMING", "center_crop", "DATA.TRAIN_JITTER_SCALES", [37, 40])
    export(model, "runs/stream.onnx", streaming=True)
    rows = run_without_glc(list_code_blocks("docs/deploying.md", "python")[1])
    points = np.array([estimate.point for estimate in stream_example_frames(model, rows[:, 0])])
    assert np.ptp(points, axis=0).min() > 10
    assert rows[:, 1:] == pytest.approx(points, abs=0.01)


def test_scoring_examples_run(demo_workspace, capsys):
    run_python_blocks("docs/scoring.md")
    assert np.isfinite(float(capsys.readouterr().out.splitlines()[-1]))


# Generated references


@pytest.mark.parametrize("file_name", generate_reference.RENDERERS)
def test_reference_is_current(file_name):
    expected = generate_reference.RENDERERS[file_name]()
    assert read_page(f"docs/{file_name}") == expected, "Run: python -m tools.generate_reference"


def test_config_reference_describes_every_key():
    text = generate_reference.render_config_reference()
    descriptions = dict(re.findall(r"^\| `([A-Z0-9_.]+)` \|.* \| (.*) \|$", text, re.M))
    assert descriptions.keys() == set(CONFIG_KEYS)
    assert all(descriptions.values())
    assert "| `DATA.NUM_FRAMES` | `int` | `8` | 1 to 256 |" in text
    assert "| `TRAIN.BATCH_SIZE` | `int` | `12` | ≥ 1 |" in text
    assert '| `TEST.PROTOCOL` | `str` | `"paper"` | `paper`, `dense` |' in text
    assert r"| `TRAIN.COMPILE` | `bool \| None` | `null` |  |" in text
    assert "| `MODEL.ARGS` | `dict[str, Any]` | `{}` |  |" in text


class StubExample:
    """Class docstring."""

    # Comment above an attribute.
    size: int | None = None  # trailing comment
    _hidden = 0

    @property
    def area(self) -> int:
        # Comment in a body.
        return self._hidden

    @area.setter
    def area(self, value):
        self._hidden = value

    def __call__(self, scale: float = 1.0):
        """Method docstring."""
        return self._scale(scale)

    def _scale(self, scale):
        return scale


def test_render_stub_omits_bodies_and_private_members():
    assert generate_reference.render_stub(StubExample).splitlines() == [
        "class StubExample:",
        '    """Class docstring."""',
        "",
        "    # Comment above an attribute.",
        "    size: int | None = None  # trailing comment",
        "",
        "    @property",
        "    def area(self) -> int: ...",
        "",
        "    def __call__(self, scale: float = 1.0):",
        '        """Method docstring."""',
    ]
