"""Take `.emp` files apart and put them together by docs/bundle.md alone, without edgemp's own reader and writer."""

import hashlib
import io
import json
import zipfile

import numpy as np


def parts(path):
    """The manifest, and a writeable copy of the values."""
    with np.load(path, allow_pickle=False) as members:
        return json.loads(members["manifest"].tobytes()), members["values"]


def sha256(contents, values):
    text = json.dumps(contents, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode() + values.tobytes()).hexdigest()


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def text_npy(text):
    return npy(np.frombuffer(text.encode(), np.uint8))


def write_members(path, compression=zipfile.ZIP_STORED, **members):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return path


def write(path, manifest, values, *, rehash=True):
    if rehash:
        manifest = manifest | {"sha256": sha256(manifest["contents"], values)}
    return write_members(path, manifest=text_npy(json.dumps(manifest)), values=npy(values))


def first_node(manifest, operation):
    return next(node for node in manifest["contents"]["network"] if node["operation"] == operation)
