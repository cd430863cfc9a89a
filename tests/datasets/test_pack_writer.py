"""Writing packs: resuming, repairing, distributing and failing."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

import glc
from glc.cli import main
from glc.datasets import pack_writer
from glc.datasets.pack_writer import PackWriter, write_pack
from glc.engine.dataset_check import check_dataset
from glc.errors import GlcError
from tests.helpers.common import make_tiny_argv, make_tiny_config
from tests.helpers.processes import GlcProcess, is_running, wait_until


def run_pack(root, pack_directory, *overrides):
    main(["pack", *make_tiny_argv(root, "unused", "DATA.PACK_DIR", pack_directory, *overrides)])
    return pack_directory


def read_pack_files(directory):
    """Return the bytes of every file but the .npz archives, which contain timestamps."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".npz"}


def raise_keyboard_interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def reference_pack(recordings, tmp_path_factory):
    return run_pack(recordings, tmp_path_factory.mktemp("pack"))


def test_write_pack_resumes_after_interruption(recordings, reference_pack, tmp_path, monkeypatch):
    write_shard = PackWriter.write_shard

    def interrupt_third_shard(writer, shard):
        if shard == 2:
            raise KeyboardInterrupt
        return write_shard(writer, shard)

    with monkeypatch.context() as patch:
        patch.setattr(PackWriter, "write_shard", interrupt_third_shard)
        with pytest.raises(SystemExit):
            run_pack(recordings, tmp_path)
    cfg = make_tiny_config(recordings, "unused", "DATA.PACK_DIR", tmp_path)
    with pytest.raises(GlcError, match="is incomplete"):
        glc.build_dataset(cfg, "train")

    modified_ns = (tmp_path / "frames-0001.bin").stat().st_mtime_ns
    run_pack(recordings, tmp_path, "DATA_LOADER.NUM_WORKERS", 2)
    assert (tmp_path / "frames-0001.bin").stat().st_mtime_ns == modified_ns
    assert read_pack_files(tmp_path) == read_pack_files(reference_pack)


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize(
    "corrupt_file", [os.unlink, partial(os.truncate, length=100)], ids=["missing", "truncated"]
)
def test_write_pack_repairs_shard(
    recordings, reference_pack, tmp_path, monkeypatch, corrupt_file, is_complete
):
    if is_complete:
        shutil.copytree(reference_pack, tmp_path, dirs_exist_ok=True)
    else:
        with monkeypatch.context() as patch:
            patch.setattr(PackWriter, "finish", raise_keyboard_interrupt)
            with pytest.raises(SystemExit):
                run_pack(recordings, tmp_path)
    corrupt_file(tmp_path / "frames-0001.bin")
    run_pack(recordings, tmp_path)
    assert read_pack_files(tmp_path) == read_pack_files(reference_pack)


@pytest.mark.slow
def test_write_pack_gives_the_same_files_with_two_ranks(recordings, reference_pack, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "glc", "pack"]
    command += make_tiny_argv(recordings, "unused", "DATA.PACK_DIR", tmp_path)
    subprocess.run(command, check=True, timeout=300)
    assert read_pack_files(tmp_path) == read_pack_files(reference_pack)


def test_write_pack_does_not_overwrite_a_different_pack(recordings, reference_pack, tmp_path):
    directory = shutil.copytree(reference_pack, tmp_path / "pack")
    with pytest.raises(SystemExit, match="contains a pack with different data, settings"):
        run_pack(recordings, directory, "DATA.LABEL_LAG", 1)
    assert read_pack_files(directory) == read_pack_files(reference_pack)


def test_write_pack_rejects_a_directory_with_other_files(recordings, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SystemExit, match="is not empty"):
        run_pack(recordings, tmp_path)


def test_write_pack_checks_disk_space_before_writing(recordings, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SystemExit, match=r"needs about .*kB, and 1.00kB is free"):
        run_pack(recordings, tmp_path)
    assert not list(tmp_path.glob("frames-*"))


def test_write_pack_skips_only_the_undecodable_training_clip(recordings, tmp_path, monkeypatch):
    encode_frames = PackWriter._encode_frames

    def fail_after_first_frame(writer, item, source):
        for data in encode_frames(writer, item, source):
            yield data
            if item.clip.video == recordings / "train/synthetic_train_002/video.mp4":
                raise GlcError("corrupt frame")

    monkeypatch.setattr(PackWriter, "_encode_frames", fail_after_first_frame)
    overrides = ["DATA.MAX_UNREADABLE", 0.2]
    run_pack(recordings, tmp_path, *overrides)
    cfg = make_tiny_config(recordings, "unused", *overrides, "DATA.PACK_DIR", tmp_path)
    packed = glc.build_dataset(cfg, "train")
    expected_clips = glc.build_dataset(make_tiny_config(recordings), "train").clips
    skipped_clip = expected_clips.pop(2)
    assert [issue.name for issue in packed.split.errors] == [skipped_clip.name]
    for actual, expected in zip(packed.clips, expected_clips, strict=True):
        assert actual.gaze.xy.tolist() == expected.gaze.xy.tolist()
    assert len(list(packed)) == 9


def kill_parent_during_encoding(pid_path):
    class ParentKillingWriter(PackWriter):  # a worker receives a subclass, but not a monkeypatch
        def _encode_frames(self, item, source):
            if multiprocessing.current_process().daemon:
                with pid_path.open("a") as file:
                    print(os.getpid(), file=file)
                os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
                time.sleep(60)  # simulates a long video
            yield b"frame"

    pack_writer.PackWriter = ParentKillingWriter


@pytest.mark.slow
def test_write_pack_workers_exit_when_the_parent_is_killed(recordings, tmp_path):
    pid_path = tmp_path / "worker_pids.txt"
    overrides = ["DATA.PACK_DIR", tmp_path / "pack", "DATA_LOADER.NUM_WORKERS", 1]
    argv = make_tiny_argv(recordings, "unused", *overrides)
    job = GlcProcess(
        tmp_path, "pack", *argv, prepare=partial(kill_parent_during_encoding, pid_path)
    )
    wait_until(lambda: pid_path.exists() and not is_running(job.processes[0].pid))
    (worker_pid,) = pid_path.read_text().split()
    try:
        wait_until(lambda: not is_running(worker_pid), seconds=10)
    finally:
        if is_running(worker_pid):
            os.kill(int(worker_pid), signal.SIGKILL)


def test_zeroed_shard_is_reported_by_check_and_rebuilt_by_pack(recordings, tmp_path):
    cfg = make_tiny_config(recordings, tmp_path / "run", "DATA.PACK_DIR", tmp_path / "pack")
    write_pack(cfg)
    shard = tmp_path / "pack/frames-0001.bin"
    expected = shard.read_bytes()
    shard.write_bytes(bytes(len(expected)))
    with pytest.raises(glc.GlcError, match=r"CRC mismatch in frames-0001\.bin\. Run `glc pack`"):
        check_dataset(cfg, decode=False)
    write_pack(cfg)
    assert shard.read_bytes() == expected
    check_dataset(cfg, decode=False)
