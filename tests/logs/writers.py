"""Write small logs in each format, with that format's own library where it can write."""

import struct

import h5py
import numpy as np
import pandas as pd
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore


def write_arrays(path, arrays):
    """Each array has a row for each step."""
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update({name: a.astype("S") if a.dtype.kind == "U" else a for name, a in arrays.items()})
    elif path.suffix == ".parquet":
        pd.DataFrame({name: a.tolist() if a.ndim > 2 else list(a) for name, a in arrays.items()}).to_parquet(path)
    else:
        flat = {name: a for name, a in arrays.items() if a.ndim == 1}
        for name, array in arrays.items():
            flat |= {f"{name}[{at}]": column for at, column in enumerate(array.T) if array.ndim == 2}
        pd.DataFrame(flat).to_csv(path, index=False)
    return path


SAMPLE = "float64[] value\nint32 mode\nstring[] name\nuint8[] image"


def write_topics(path, topics, names=lambda topic, index: [], image=0):
    """`topics` maps a name to its times in microseconds and its rows, which become the vector `value`."""
    messages = sorted(
        ((int(time), topic, index) for topic, (times, _) in topics.items() for index, time in enumerate(times)),
    )
    if path.suffix == ".ulg":
        return _write_ulog(path, topics, messages)
    is_ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.EMPTY)
    store.register(get_types_from_msg(SAMPLE, "test/msg/Sample"))
    storage = rosbag2.StoragePlugin.MCAP if "mcap" in path.name else rosbag2.StoragePlugin.SQLITE3
    serialize = store.serialize_ros1 if is_ros1 else store.serialize_cdr
    with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=storage) as bag:
        connections = {topic: bag.add_connection(topic, "test/msg/Sample", typestore=store) for topic in topics}
        for time, topic, index in messages:
            value, pixels = np.array(topics[topic][1][index], float), np.zeros(image * (topic == "camera"), np.uint8)
            message = store.types["test/msg/Sample"](value, index // 10, names(topic, index), pixels)
            bag.write(connections[topic], 1000 * time, serialize(message, "test/msg/Sample"))
    return path


def _write_ulog(path, topics, messages):
    """A topic such as `motor[1]` is a second instance."""

    def record(kind, body):
        return struct.pack("<HB", len(body), ord(kind)) + body

    content = b"ULog\x01\x12\x35\x01" + struct.pack("<Q", 0)
    for topic, (_, rows) in topics.items():
        if "[" not in topic:
            content += record("F", f"{topic}:uint64_t timestamp;double[{len(rows[0])}] value;int32_t mode;".encode())
    for number, topic in enumerate(topics):
        content += record("A", struct.pack("<BH", "[1]" in topic, number) + topic.split("[")[0].encode())
    for time, topic, index in messages:
        row = topics[topic][1][index]
        content += record("D", struct.pack(f"<HQ{len(row)}di", list(topics).index(topic), time, *row, index // 10))
    path.write_bytes(content)
    return path
