"""Race edgemp against its peers, and print the tables of docs/benchmarks.md. Run it on a quiet machine.

Usage: python -m benchmarks.speed [TABLE...]
"""

import argparse
import platform
import warnings

import torch

from benchmarks.speed import eigen, limits, microcontrollers, python_peers, sequences
from edgemp.compiler.instruction_sets import host_instruction_set

TABLES = {
    "python": python_peers.single_rows,
    "python-int8": python_peers.integers,
    "eigen": eigen.race,
    "microcontrollers": microcontrollers.race,
    "microcontrollers-int8": microcontrollers.integers,
    "steps": microcontrollers.additions,
    "sequences": sequences.from_python_table,
    "sequences-microcontrollers": sequences.microcontroller_table,
    "lengths": sequences.length_table,
    "batches": python_peers.batches,
    "activations": limits.activations,
    "mc": limits.monte_carlo,
    "worst-case": limits.worst_case,
    "growth": limits.growth,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; all by default")
    names = parser.parse_args().tables or list(TABLES)
    if unknown := set(names) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()}")
    warnings.simplefilter("ignore", DeprecationWarning)  # PyTorch's older ONNX exporter
    torch.set_num_threads(1)
    print(f"{platform.machine()}, {host_instruction_set().name}\n")
    for name in names:
        print(f"## {name}\n")
        TABLES[name]()


if __name__ == "__main__":
    main()
