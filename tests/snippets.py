"""Run the code in a Markdown page as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def snippets(page):
    """The language and the code of each Python or shell block, in order."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def run_shell(script, folder, environment=Path(sys.executable).parent):
    """Run `script` with a virtual environment's programs first on the path, and return what it printed."""
    variables = os.environ | {"PATH": os.pathsep.join([str(environment), *os.get_exec_path()])}
    # `set -e` overlooks a failure before `&&`, so those commands get lines of their own.
    command = ["bash", "-exo", "pipefail", "-c", script.replace(" && ", "\n")]
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
