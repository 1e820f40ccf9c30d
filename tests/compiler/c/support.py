import subprocess

from tests.toolchains import require

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wdouble-promotion", "-Wvla", "-Werror"]
M4F = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard", "-O2", *STRICT]


def run(folder, *command):
    """What a command that must succeed prints."""
    result = _completed(folder, command)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(folder, *command):
    """The complaint of a command that must fail."""
    result = _completed(folder, command)
    assert result.returncode != 0
    return result.stderr


def _completed(folder, command):
    if command[0] != "./a.out":
        require(command[0])
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)
