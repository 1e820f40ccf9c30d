"""Seeded fuzzing of the reader. EDGEMP_FUZZ_ROUNDS makes it run for longer."""

import copy
import os
import random

import numpy as np

import edgemp
from edgemp import EdgempError, reference
from edgemp.report.network import bundle_details
from tests.bundle import forgery

ROUNDS = int(os.environ.get("EDGEMP_FUZZ_ROUNDS", "400"))
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 2**31, 10**400, 0.5, 1.0, 1e-300, 1 - 1e-12, 1e308, float("nan")),
    *("", "1", "relu", "clip", "add", "concat", "softmax", "\ud800", "*/\n\x1b"),
    *([], [0], [0, 0], [[0, 1]], [[0.5, "1"]], [1e30, -1e30], {}, {"array": []}, {"array": [0]}, {"array": [True]}),
]


def opened(path):
    """The bundle, or None if it was refused as it should be."""
    try:
        return edgemp.load(path)
    except EdgempError as error:
        assert str(path) in str(error)
        assert str(error).isprintable()
        return None


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        # Most of the structure is at the two ends.
        start = rng.choice([rng.randrange(200), len(content) - rng.randint(1, 200), rng.randrange(len(content))])
        length = rng.choice([1, 1, 2, 4])
        content[start : start + length] = rng.choice([rng.randbytes(length), b"\xff" * length, bytes(length), b""])
    return content


def places(container):
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from places(container[key])


def mutate(contents, rng):
    (container, key), (other_container, other_key) = rng.sample(list(places(contents)), 2)
    match rng.randrange(6):
        case 0:
            del container[key]
        case 1:
            container[key] = copy.deepcopy(other_container[other_key])
        case 2 if isinstance(container[key], int):
            container[key] += rng.choice([-1, 1])
        case _:
            container[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def test_damaged_bytes_are_refused_or_change_nothing(bundle, saved):
    content, refusals = saved.read_bytes(), 0
    for seed in range(ROUNDS):
        saved.write_bytes(damaged(content, random.Random(seed)))
        result = opened(saved)
        assert result is None or result.sha256 == bundle.sha256, seed
        refusals += result is None
    assert refusals > ROUNDS / 2


def test_a_forged_manifest_is_refused_or_gives_a_bundle_that_works(saved):
    original, values = forgery.parts(saved)
    accepted = 0
    for seed in range(ROUNDS):
        rng, manifest = random.Random(seed), copy.deepcopy(original)
        for _ in range(rng.choice([1, 1, 2])):
            mutate(manifest["contents"], rng)
        if (result := opened(forgery.write(saved, manifest, values))) is None:
            continue
        accepted += 1
        with np.errstate(all="ignore"):
            assert reference.plain(result.network, result.test_inputs).shape == result.test_outputs.shape, seed
        bundle_details(result, is_saved=True)
        result.save(saved)
        assert edgemp.load(saved).sha256 == result.sha256, seed
    assert 0 < accepted < ROUNDS / 2
