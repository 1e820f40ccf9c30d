"""Targets are data: a folder with a `target.toml` that says how to build firmware and how to run it."""

import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import tomli

from edgemp.errors import EdgempError
from edgemp.support.assets import asset_folder
from edgemp.support.files import PathLike

DESCRIPTION_FILE = "target.toml"

_REQUIRED_TEXT = ("description", "instruction_set", "compiler", "run")
_OPTIONAL_TEXT = ("flags", "link_flags", "prepare")
_LISTS = ("sources", "defines", "packages")
_COMMAND_LINES = ("compiler", "flags", "link_flags", "prepare", "run")
_PORT_SUFFIXES = (".c", ".h", ".s", ".S", ".ld", ".specs", ".sh", ".cfg")


class Kind(Enum):
    """These are the forms of `--target` that do not name a folder."""

    GENERIC = "generic"
    NUMBA = "numba"
    SERIAL = "serial:PORT"
    SSH = "ssh://HOST"


_PATTERNS = {Kind.GENERIC: "generic$", Kind.NUMBA: "numba$", Kind.SERIAL: "serial:", Kind.SSH: "ssh://"}


@dataclass(frozen=True)
class Target:
    """docs/new-board.md explains the fields."""

    name: str
    folder: Path
    description: str
    instruction_set: str
    compiler: tuple[str, ...]
    run: tuple[str, ...]
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    prepare: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        """This tells builds for different targets apart, and does not depend on where the folder is kept."""
        return shlex.join([self.folder.resolve().name, *self.compiler, *self.flags])

    def port_files(self) -> dict[str, bytes]:
        """Read the files in targets/common and the target's own, which replace any of the same name."""
        paths = [*sorted((asset_folder("targets") / "common").iterdir()), *sorted(self.folder.iterdir())]
        try:
            return {path.name: path.read_bytes() for path in paths if path.suffix in _PORT_SUFFIXES}
        except OSError as error:
            raise EdgempError(f"Cannot read {error.filename}: {error.strerror}. Repair or remove it.") from error

    def missing_programs(self) -> list[str]:
        programs = [command[0] for command in (self.compiler, self.prepare, self.run) if command]
        # Relative paths and the image exist only in the build folder.
        installed = [name for name in programs if Path(name).is_absolute() or not {"/", "{"} & set(name)]
        return [name for name in dict.fromkeys(installed) if not shutil.which(name)]

    @property
    def install_line(self) -> str | None:
        return shlex.join(["sudo", "apt-get", "install", *self.packages]) if self.packages else None

    @property
    def remedy(self) -> str:
        return f"On Debian or Ubuntu: {self.install_line}" if self.install_line else "Install it, or put it on PATH."

    def require_programs(self) -> None:
        if missing := self.missing_programs():
            raise EdgempError(f"The target {self.name} needs {' and '.join(missing)}. {self.remedy}")


def shipped_names() -> list[str]:
    return sorted(path.parent.name for path in asset_folder("targets").glob(f"*/{DESCRIPTION_FILE}"))


def parse_target(name: PathLike, accepted: Sequence[Kind]) -> Target | Kind:
    """Read a `--target`. A command takes any shipped target or folder, and the `accepted` kinds besides."""
    text = str(name)
    kind = next((kind for kind, pattern in _PATTERNS.items() if re.match(pattern, text)), None)
    if kind is None:
        return find_target(text, accepted)
    if kind not in accepted:
        raise EdgempError(f"The target {text!r} cannot be used here. Choose {_choices(accepted)}.")
    return kind


def find_target(name: PathLike, others: Sequence[Kind] = ()) -> Target:
    """Load a shipped target or the user's folder. The error message also offers the `others`."""
    name = str(name)
    folder = asset_folder("targets") / name if name in shipped_names() else Path(name)
    try:
        settings = tomli.loads((folder / DESCRIPTION_FILE).read_text(encoding="utf-8-sig"))
        return Target(name=name, folder=folder, **_checked(settings))
    except (FileNotFoundError, NotADirectoryError):
        raise EdgempError(f"There is no target {name!r}. Choose {_choices(others)}.") from None
    except (OSError, ValueError) as error:
        raise EdgempError(f"Cannot use {folder / DESCRIPTION_FILE}: {error}. See docs/new-board.md.") from error


def _choices(kinds: Sequence[Kind]) -> str:
    return ", ".join(
        [*(kind.value for kind in kinds), *shipped_names(), f"or a folder that holds a {DESCRIPTION_FILE}"]
    )


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _LISTS:
            if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
                raise ValueError(f"{key} must be a list of strings")
            checked[key] = tuple(value)
        elif key in _REQUIRED_TEXT + _OPTIONAL_TEXT:
            if not isinstance(value, str):
                raise ValueError(f"{key} must be a string")
            checked[key] = tuple(shlex.split(value)) if key in _COMMAND_LINES else value
        else:
            raise ValueError(f"there is no setting {key!r}")
    if missing := [key for key in _REQUIRED_TEXT if not checked.get(key)]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    return checked
