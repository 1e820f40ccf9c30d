"""Ports, counters and budgets, on hand-written models whose costs are known."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edgemp import EdgempError
from edgemp.emit.firmware import Coverage
from edgemp.emit.targets import find_target
from edgemp.harness import processes
from edgemp.harness.building import DoesNotFitError, is_ready, running
from tests.harness.support import emulated_targets, ready_target, toy_model

X = np.zeros(2, np.float32)

# Two instructions a turn, for as many turns as the bits of x[0] say.
LOOP = r"""
    uint32_t turns;
    memcpy(&turns, x, 4);
    #if defined(__riscv)
    __asm__ volatile("1: addi %0, %0, -1\n bnez %0, 1b" : "+r"(turns));
    #elif defined(__aarch64__)
    __asm__ volatile("1: subs %w0, %w0, 1\n b.ne 1b" : "+r"(turns) : : "cc");
    #else
    __asm__ volatile(".syntax unified\n 1: subs %0, %0, #1\n bne 1b" : "+l"(turns) : : "cc");
    #endif
"""
USE_STACK = "volatile char deep[{size}]; for (int i = 0; i < {size}; ++i) deep[i] = 0;"


def turns(count):
    return np.array([count, 0], np.uint32).view(np.float32)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@emulated_targets
def test_the_counter_counts_a_known_loop(name):
    with running(ready_target(name), toy_model(LOOP)) as device:
        base = device.time(turns(1), 1)[0]
        assert device.unit == "instructions"
        assert 2 <= base < 200
        assert set(device.time(turns(1_001), 20)) == {base + 2_000}
        # Longer than SysTick lasts. The clock's scale crosses as a float32.
        assert device.time(turns(10_000_001), 1)[0] == pytest.approx(base + 20_000_000, abs=3)


@pytest.mark.parametrize("name", ["cortex-m4f", "rv32imc", "aarch64", "host"])
def test_memory_is_measured(name):
    model = toy_model(
        USE_STACK.format(size=600) + "deep[0] = table[(int)x[0]];", "static const char table[10000] = {1, 2};"
    )
    with running(ready_target(name), model) as device:
        memory = device.memory([X])
    assert memory.workspace == 12
    assert 10_000 < memory.flash < 11_000
    assert 600 <= memory.stack < 700
    assert not memory.stack_is_lower_bound


@pytest.mark.parametrize("reading", ["~TIMER->value & 0xFFFF", "TIMER->value"], ids=["16 bits", "counting down"])
def test_an_unfit_timer_is_refused(tmp_path, reading):
    folder = shutil.copytree(ready_target("cortex-m4f").folder, tmp_path / "board")
    port = find_target(folder).port_files()["mps2_port.c"].decode()
    (folder / "mps2_port.c").write_text(port.replace("~TIMER->value", reading))
    with running(find_target(folder), toy_model()) as device, pytest.raises(EdgempError, match="ran backwards"):
        device.time(X, 1)


@pytest.mark.parametrize("name", ["cortex-m4f", "rv32imafc"])
def test_the_harness_survives_link_time_optimisation(name):
    target = ready_target(name)
    with running(replace(target, flags=(*target.flags, "-O3", "-flto")), toy_model()) as device:
        assert device.predict(X + 2).mean.tolist() == [2, 2]


def test_the_stack_is_the_deepest_over_the_rows():
    deep = f"static __attribute__((noinline)) void descend(void) {{ {USE_STACK.format(size=600)} }}"
    with running(ready_target("cortex-m4f"), toy_model("if (x[0] > 1) descend();", deep)) as device:
        assert device.memory([X]).stack < 100 and device.memory([X, X + 2, X]).stack >= 600


@pytest.mark.parametrize("name", ["cortex-m0", "rv32imc", "aarch64"])
def test_flash_counts_the_self_test_and_no_c_library(name):
    model = toy_model("mean[0] = powf(x[0], x[1]); if (isnan(mean[0])) return 1;", "#include <math.h>")
    checking = "static const volatile char rows[5000] = {1};\n#define toy_selftest(work) rows[7]"
    model = replace(model, text=model.text.replace("#define toy_selftest(work) 0", checking))
    with running(ready_target(name), model) as device:
        assert 5_000 < device.memory([X]).flash < 5_600


def test_windows_runs_compilers_and_refuses_the_rest(monkeypatch):
    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(os, "killpg")
    assert is_ready(ready_target("host"))
    with pytest.raises(EdgempError, match="WSL"), running(ready_target("host"), toy_model()):
        pass


def test_stack_beyond_the_probe_is_a_lower_bound():
    with running(ready_target("cortex-m0"), toy_model(USE_STACK.format(size=1200))) as device:
        assert device.memory([X]).stack_is_lower_bound


@pytest.mark.parametrize(("qualifier", "region", "capacity"), [("const", "FLASH", 256 << 10), ("", "RAM", 14 << 10)])
def test_a_model_that_does_not_fit_says_by_how_much(qualifier, region, capacity):
    model = toy_model("if (table[(int)x[0]]) return 1;", f"{qualifier} char table[{capacity + 50_000}] = {{1}};")
    with pytest.raises(DoesNotFitError) as error, running(ready_target("cortex-m0"), model):
        pass
    excess = int(re.search(rf"([\d,]+) bytes more {region}", str(error.value))[1].replace(",", ""))
    assert 50_000 < excess < 55_000


def test_checks_that_do_not_fit_are_left_out():
    model = toy_model()
    wide = replace(model, text=model.text.replace("TOY_INPUTS 2", "TOY_INPUTS 100"))
    with running(ready_target("cortex-m0"), wide, Coverage.WITH_INPUT_COVARIANCE) as device:
        assert device.coverage == Coverage.WITH_LINEARIZE


@pytest.mark.parametrize("name", ["cortex-m4f", "rv32imc", "aarch64", "host"])
def test_a_fault_is_reported_and_the_process_is_gone(name):
    message = "crashed" if name == "host" else "faulted"
    with (
        pytest.raises(EdgempError, match=message),
        running(ready_target(name), toy_model("__builtin_trap();")) as device,
    ):
        device.predict(X)
    assert not is_alive(device.link.channel.process.pid)


def test_a_hang_is_reported_and_the_emulator_is_gone():
    hanging = running(ready_target("cortex-m4f"), toy_model("for (;;) {}"), patience=0.3)
    with pytest.raises(EdgempError, match="silent"), hanging as device:
        device.predict(X)
    assert not is_alive(device.link.channel.process.pid)


def test_the_emulator_goes_even_if_edgemp_is_killed(tmp_path):
    ready_target("cortex-m4f")
    script = """if True:
        import os, signal
        from edgemp.harness.building import running
        from tests.harness.support import ready_target, toy_model
        with running(ready_target("cortex-m4f"), toy_model()) as device:
            print(device.link.channel.process.pid, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    root, environment = Path(__file__).parents[2], os.environ | {"TMPDIR": str(tmp_path)}
    killed = subprocess.run([sys.executable, "-c", script], cwd=root, env=environment, capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    pid, limit = int(killed.stdout), time.monotonic() + 20
    while is_alive(pid) and time.monotonic() < limit:
        time.sleep(0.01)
    assert not is_alive(pid)


def test_a_compiler_error_is_quoted():
    with pytest.raises(EdgempError, match="no_such_name"), running(ready_target("host"), toy_model("no_such_name;")):
        pass
