"""Each file here is small, and would take a great deal of memory or time if its claims were believed."""

import io
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from edgemp.bundle.archive import MAX_MANIFEST_BYTES, MAX_UNPACKED_BYTES
from tests.bundle import forgery

# Past either cap, the refusal would be a MemoryError's, or would never be printed.
LOAD_UNDER_CAPS = """
import resource, sys
import edgemp

with open("/proc/self/statm") as sizes:
    memory = int(sizes.read().split()[0]) * resource.getpagesize() + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
try:
    edgemp.load(sys.argv[1])
except edgemp.EdgempError as error:
    assert not isinstance(error.__cause__, MemoryError)
    print(error)
"""
MANIFEST = forgery.text_npy('{"format": "edgemp", "version": 1, "sha256": "", "contents": {}}')


def npy_header(length):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (length,)})
    return stream.getvalue()


def zip_bomb(path):
    values = npy_header(MAX_UNPACKED_BYTES // 4 + 1) + bytes(MAX_UNPACKED_BYTES + 4)
    forgery.write_members(path, zipfile.ZIP_DEFLATED, manifest=MANIFEST, values=values)


def zip_bomb_that_claims_to_be_small(path):
    zip_bomb(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 1_000)  # the last member's unpacked size
    path.write_bytes(content)


def huge_manifest(path):
    forgery.write_members(path, zipfile.ZIP_DEFLATED, manifest=forgery.text_npy(" " * (MAX_MANIFEST_BYTES + 1)))


def manifest_of_empty_lists(path):
    contents = "[]," * (MAX_MANIFEST_BYTES // 3 - 100)
    manifest = forgery.text_npy(f'{{"format": "edgemp", "version": 1, "sha256": "", "contents": [{contents}0]}}')
    forgery.write_members(path, zipfile.ZIP_DEFLATED, manifest=manifest, values=npy_header(0))


def nested_manifest(path):
    forgery.write_members(path, manifest=forgery.text_npy("[" * 500_000))


def unbounded_compression(path):
    forgery.write_members(path, zipfile.ZIP_BZIP2, manifest=MANIFEST)


def lying_array_header(path):
    forgery.write_members(path, manifest=MANIFEST, values=npy_header(10**12))


def many_members(path):
    forgery.write_members(path, **dict.fromkeys(map(str, range(5_000)), b""))


def lying_shape(path):
    manifest, values = forgery.parts(path)
    forgery.first_node(manifest, "dense")["weight"] = {"array": [10**6, 10**6]}
    forgery.write(path, manifest, values)


def graph(inputs, layers):
    """Forge a network of layers that have no weights."""

    def forge(path):
        network = [{"operation": "input", "sources": [], "size": inputs}, *layers]
        manifest = {"format": "edgemp", "version": 1, "contents": {"network": network, "calibration": None}}
        forgery.write(path, manifest, np.zeros(0, np.float32))

    return forge


def chain(length, operation, copies=1, **fields):
    return [{"operation": operation, "sources": [source] * copies, **fields} for source in range(length)]


def narrowed(layers, width):
    return [*layers, {"operation": "slice", "sources": [len(layers)], "start": 0, "stop": width}]


FORGERIES = {
    "zip bomb": (zip_bomb, "too large"),
    "zip bomb that claims to be small": (zip_bomb_that_claims_to_be_small, "damaged"),
    "huge manifest": (huge_manifest, "too large"),
    "manifest of empty lists": (manifest_of_empty_lists, "altered"),
    "nested manifest": (nested_manifest, "damaged"),
    "unbounded compression": (unbounded_compression, "unknown compression"),
    "lying array header": (lying_array_header, "wrong type or size"),
    "many members": (many_members, "too many members"),
    "lying shape": (lying_shape, "damaged"),
    "huge input": (graph(10**12, []), "outside 1 to 2,097,152"),
    "deep": (graph(1, chain(50_000, "dropout", rate=0.1)), "more than 2,000 layers"),
    "doubling": (graph(1, chain(100, "concat", copies=2)), "outside 1 to 2,097,152"),
    "fanning": (
        graph(1, [*chain(1_990, "add", copies=2), {"operation": "concat", "sources": [1_990] * 100}]),
        "connections",
    ),
    "wide and deep": (graph(32_768, narrowed(chain(1_000, "dropout", rate=0.1), 1)), "units in all"),
    "wide with many outputs": (graph(16_384, narrowed(chain(10, "dropout", rate=0.1), 1_024)), "units times outputs"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize(("forge", "reason"), FORGERIES.values(), ids=FORGERIES)
def test_it_is_refused_under_a_cap_on_memory_and_time(saved, forge, reason):
    forge(saved)
    child = subprocess.run([sys.executable, "-c", LOAD_UNDER_CAPS, saved], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert reason in child.stdout.replace(str(saved), "")
