"""Tells the user's own code from libraries' and frameworks', and names its files without telling a home folder."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from pathlib import Path
from types import FrameType

from ..values.text import printable


class Owner(Enum):
    FRAMEWORK = "its lines are never shown"
    LIBRARY = "it may hold a model and its loss"
    USER = "not installed, so the user's own"


_FRAMEWORKS = frozenset(
    {"torch", "pytorch_lightning", "lightning", "lightning_fabric", "lightning_utilities", "lightning_graphviz"}
    | {"accelerate", "torchmetrics", "numpy", "sympy", "tqdm", "rich", "tensorboard", "fsspec", "IPython", "_pytest"}
)
_TRAINERS = ("pytorch_lightning.trainer", "lightning.pytorch.trainer", "transformers.trainer")
_INSTALLED = ("site-packages", "dist-packages")
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


@lru_cache(maxsize=4096)
def _owner(file: str, module: str) -> Owner:
    if module.partition(".")[0] in _FRAMEWORKS or module.startswith(_TRAINERS):
        return Owner.FRAMEWORK
    if any(folder in file for folder in _INSTALLED):
        return Owner.LIBRARY
    is_generated = file.startswith(("<frozen", "<eval_with_key", "<lambda>")) or "torchinductor" in file
    return Owner.FRAMEWORK if is_generated or file.startswith(_STANDARD_LIBRARY) else Owner.USER


def owner_of(frame: FrameType) -> Owner:
    return _owner(frame.f_code.co_filename, str(frame.f_globals.get("__name__", "")))


def owner_of_file(file: str) -> Owner:
    """Where only the file is known, its package is told by its folder."""
    parts = Path(file).parts
    packages = (package for folder, package in zip(parts, parts[1:]) if folder in _INSTALLED)  # noqa: RUF007
    return _owner(file, next(packages, ""))


def is_trainer(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_TRAINERS)


def _project_of(file: Path, here: Path) -> Path:
    home = Path(os.path.expanduser("~"))
    folders = [folder for folder in file.parents if folder not in home.parents]  # a path from these would tell the home
    installed = (folder for folder in folders if folder.name in _INSTALLED)
    marked = (folder for folder in folders if any(os.path.exists(folder / mark) for mark in _PROJECT_MARKS))
    return next(installed, None) or next(marked, None) or (here if here in folders else file.parent)


def _cell_name(file: str) -> str:
    """`Cell In[3]`, as a notebook's tracebacks have it. The file of a cell is a temporary one, named by a hash."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    format_name = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return " ".join(format_name(file) or ()) if format_name else ""


@lru_cache(maxsize=4096)
def _relative(file: str, here: str) -> str:
    if cell := _cell_name(file):
        return cell
    if file.startswith("<"):  # typed in
        return printable(file)
    path = Path(os.path.normpath(os.path.join(here, file)))
    return printable(path.relative_to(_project_of(path, Path(here))).as_posix())


def source_text(file: str, line: int) -> str:
    """`models/vae.py:31`, from the project's root; failing that from here, or by the file's name alone."""
    return f"{_relative(file, os.getcwd())}:{line}"


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first. Keep none of them, as that would keep its tensors."""
    while frame is not None:
        yield frame
        frame = frame.f_back
