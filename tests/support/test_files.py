import errno
import io
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.support.files import replacing, write_atomically
from tests import networks


def test_text_is_written_as_utf8_into_new_folders(tmp_path):
    path = write_atomically(tmp_path / "new" / "folder" / "a.txt", "角度\n")
    assert path.read_bytes() == "角度\n".encode()
    assert list(path.parent.iterdir()) == [path]


def test_a_replaced_file_keeps_its_links_and_permissions(tmp_path):
    private, link = write_atomically(tmp_path / "private", "old"), tmp_path / "link"
    private.chmod(0o600)
    link.symlink_to(private)
    write_atomically(link, "new")
    assert (private.read_text(), private.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)


def test_a_full_disk_leaves_the_old_file(tmp_path):
    path = write_atomically(tmp_path / "a.txt", "old")
    with pytest.raises(EdgempError, match=r"a\.txt: No space"), replacing(path) as scratch:
        scratch.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", [".", "pipe", "file/inside", "n" * 300])
def test_a_path_that_cannot_hold_a_file_is_refused(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    with pytest.raises(EdgempError, match="Cannot write"):
        write_atomically(tmp_path / name, "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "pipe"]


@pytest.mark.parametrize("path", [None, 1, io.BytesIO(), "a\0b"])
def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(EdgempError, match="path is needed"):
        write_atomically(path, "")


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_the_old_file_and_nothing_else(tmp_path, interruption):
    networks.mlp().save(tmp_path / "net.emp")
    np.save(tmp_path / "x.npy", np.ones((2_000_000, 5), np.float16))  # several seconds' work
    old = write_atomically(tmp_path / "out" / "y.csv", "old")
    with subprocess.Popen(
        [sys.executable, "-m", "edgemp", "predict", "net.emp", "x.npy", "-o", old],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as command:
        while not any(path.stat().st_size for path in old.parent.iterdir() if path != old):
            assert command.poll() is None, command.stderr.read()
            time.sleep(0.01)
        command.send_signal(interruption)
        _, errors = command.communicate()
    assert command.returncode == 128 + interruption
    assert "Traceback" not in errors
    assert old.read_text() == "old"
    assert list(old.parent.iterdir()) == [old]
