import json
import os
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import edgemp
from edgemp import EdgempError
from edgemp.bundle.archive import MAX_MANIFEST_BYTES
from tests.bundle import forgery


def assert_refused(path, reason):
    with pytest.raises(EdgempError, match=reason) as refusal:
        edgemp.load(path)
    assert str(path) in str(refusal.value)


def test_numpy_reads_the_file_and_the_hash_is_as_documented(bundle, saved):
    manifest, values = forgery.parts(saved)
    assert (manifest["format"], manifest["version"], values.dtype) == ("edgemp", 3, "<f4")
    assert manifest["sha256"] == forgery.sha256(manifest["contents"], values) == bundle.sha256


def test_another_process_saves_the_same_bytes(saved, tmp_path):
    copy = tmp_path / "copy.emp"
    code = "import edgemp, sys; edgemp.load(sys.argv[1]).save(sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, saved, copy], env=os.environ | {"TZ": "Asia/Tokyo"}, check=True)
    assert copy.read_bytes() == saved.read_bytes()


def test_a_compressed_copy_opens(bundle, saved, tmp_path):
    with np.load(saved) as members:
        np.savez_compressed(tmp_path / "small.npz", **members)
    assert edgemp.load(tmp_path / "small.npz").sha256 == bundle.sha256


@pytest.mark.parametrize("length", [0, 3, 200, 5_000, -100, -1])
def test_a_truncated_file_is_refused(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    assert_refused(saved, "truncated")


def test_one_altered_bit_of_a_weight_is_refused(saved):
    manifest, values = forgery.parts(saved)
    values.view(np.uint32)[100] ^= 1
    assert_refused(forgery.write(saved, manifest, values, rehash=False), "altered")


def test_an_altered_rate_is_refused(saved):
    manifest, values = forgery.parts(saved)
    forgery.first_node(manifest, "dropout")["rate"] = 0.5
    assert_refused(forgery.write(saved, manifest, values, rehash=False), "altered")


def test_an_added_member_is_refused(saved):
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("notes.txt", "")
    assert_refused(saved, "altered")


@pytest.mark.parametrize("content", [b"angle,speed\n1,2\n", pickle.dumps({}), forgery.npy(np.zeros(3))])
def test_a_foreign_file_is_refused(saved, content):
    saved.write_bytes(content)
    assert_refused(saved, "not an edgemp bundle")


@pytest.mark.parametrize(
    "members",
    [
        {"weights": forgery.npy(np.zeros(3))},
        {"manifest": forgery.text_npy('{"format": "other", "version": 1}')},
        {"manifest": forgery.text_npy('{"format": "edgemp", "version": true}')},
        {"manifest": forgery.text_npy('{"format": "edgemp", "version": 0}')},
        {"manifest": forgery.npy(np.array([{"format": "edgemp"}]))},
    ],
    ids=["another npz", "another format", "no number", "no such version", "a pickle"],
)
def test_a_foreign_archive_is_refused(saved, members):
    assert_refused(forgery.write_members(saved, **members), "not an edgemp bundle")


def test_a_newer_format_is_refused_whatever_else_has_changed(saved):
    forgery.write_members(saved, manifest=forgery.text_npy(json.dumps({"format": "edgemp", "version": 99})))
    assert_refused(saved, "format version 99.*upgrade")


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")
    assert_refused(tmp_path, "not a regular file")
    assert_refused(tmp_path / "missing.emp", "No such file")


def test_a_bundle_that_could_not_be_read_back_is_not_written(bundle, tmp_path):
    wordy = replace(bundle, input_names=["a" * MAX_MANIFEST_BYTES, *"bcdef"])
    with pytest.raises(EdgempError, match="Shorten"):
        wordy.save(tmp_path / "wordy.emp")
