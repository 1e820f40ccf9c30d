"""The C header against a plain pass in fixed-size Eigen, in one program with one set of flags."""

import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from jinja2 import Template

import edgemp
from benchmarks.markdown_table import print_table
from benchmarks.speed.networks import SHAPES, Contestant

METHODS = ("plain", "diagonal", "skew")
FLAGS = ["-O3", "-march=native", "-fno-math-errno", "-DNDEBUG", "-DEIGEN_STACK_ALLOCATION_LIMIT=0"]


def times(net):
    source = Template(Path(__file__).with_name("eigen.cpp.j2").read_text()).render(shape=net.shape, methods=METHODS)
    with tempfile.TemporaryDirectory() as folder:
        for method in METHODS:
            edgemp.emit_c(replace(net.bundle, name=method), folder, method=method, target="host")
        Path(folder, "race.cpp").write_text(source)
        subprocess.run(
            ["g++", *FLAGS, "-isystem", "/usr/include/eigen3", "race.cpp", "-o", "race"], cwd=folder, check=True
        )
        return [float(time) for time in subprocess.check_output([Path(folder, "race")]).split()]


def race():
    def row(net):
        *ours, peer = times(net)
        return [net.name, f"{peer:.3f}", *(f"{time / peer:.2f}" for time in ours)]

    header = ["Network", "Eigen, µs", *(f"`{method}` / Eigen" for method in METHODS)]
    print_table(header, [row(Contestant(shape)) for shape in SHAPES])
