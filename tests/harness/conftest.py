import getpass
import os
import shlex
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgemp.harness.processes import child
from tests.toolchains import find, require


@pytest.fixture
def ssh_board(tmp_path, monkeypatch):
    """An OpenSSH server on loopback with throw-away keys, and an `ssh` on PATH that knows only those."""
    require("ssh", "sshd", "ssh-keygen", "cc")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd insists on it
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    scratch = tmp_path / "the board's tmp"
    scratch.mkdir()

    (tmp_path / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {tmp_path}/host_key
        AuthorizedKeysFile {tmp_path}/user_key.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        SetEnv "TMPDIR={scratch}"
        ForceCommand echo Welcome to the board; eval "$SSH_ORIGINAL_COMMAND"
    """)
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host_key.pub').read_text()}")
    (tmp_path / "ssh_config").write_text(f"""
        IdentityFile {tmp_path}/user_key
        IdentitiesOnly yes
        IdentityAgent none
        RemoteCommand tmux attach
        RequestTTY force
        UserKnownHostsFile {tmp_path}/known_hosts
    """)
    wrapper = tmp_path / "bin" / "ssh"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([find("ssh"), "-F", str(tmp_path / "ssh_config")])} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)

    log = tmp_path / "sshd.log"
    log.touch()
    with child([find("sshd"), "-D", "-f", str(tmp_path / "sshd_config"), "-E", str(log)], None) as server:
        limit = time.monotonic() + 30
        while "Server listening" not in log.read_text():
            assert server.poll() is None and time.monotonic() < limit, log.read_text()
            time.sleep(0.01)
        address = f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        yield SimpleNamespace(address=address, scratch=scratch, user_key=tmp_path / "user_key")
