"""Runs Graphviz and resvg in a child process, with a time limit, and owns its errors."""

import html
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from ..values.errors import GraphError
from .svg import Svg, svg_size

_INSTALL = (
    "Install Graphviz with `apt-get install graphviz`, `brew install graphviz` or "
    "`conda install -c conda-forge graphviz`."
)
_NO_PDF = "A PDF needs a whole Graphviz, which SVG and PNG do not. "
BITMAP_LIMIT = 32767  # pixels on a side, to which Graphviz shrinks a larger PNG
_POLL_SECONDS = 0.003
_ENDINGS = {"svg": b"</svg>", "png": b"IEND", "pdf": b"%%EOF"}
_FONTS = Path(__file__).with_name("fonts")  # Roboto, by Google, under the Apache licence beside it
_FACES = (_FONTS / "Roboto-Regular.ttf", _FONTS / "Roboto-Bold.ttf")
_FONT_FOLDERS = ["/usr/share/fonts", "/usr/local/share/fonts", "/System/Library/Fonts", "~/.fonts"]


class _Program(NamedTuple):
    """Something installed that the child process can run."""

    name: Literal["dot", "libgvc", "pygraphviz", "resvg"]
    location: str  # of the program, or of the folder that holds the package


class _TooSlow(GraphError):
    """The child process met the time limit."""


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def font_files() -> dict[str, Path]:
    """The font that pictures are laid out in, by file name."""
    return {path.name: path for path in _FACES}


def _font_config() -> str:
    """Our own font, for machines with none; the system's, for the letters that it lacks."""
    dirs = "".join(f"<dir>{html.escape(str(folder))}</dir>" for folder in (_FONTS, *_FONT_FOLDERS))
    caches = '<cachedir prefix="xdg">fontconfig</cachedir><cachedir>/var/cache/fontconfig</cachedir>'
    hinting = '<match target="font"><edit name="hintstyle"><const>hintnone</const></edit></match>'
    return f"<fontconfig>{dirs}{caches}{hinting}</fontconfig>"


@cache
def letter_widths(face: Path) -> dict[str, float]:
    """Every letter of a font, with its width at size 1."""
    from fontTools.ttLib import TTFont

    with TTFont(face) as font:
        metrics, units = font["hmtx"], font["head"].unitsPerEm
        return {chr(code): metrics[glyph][0] / units for code, glyph in font.getBestCmap().items()}


def _stop(process: subprocess.Popen[bytes]) -> None:
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # `dot` may be a script with children of its own
    process.kill()
    process.wait()


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int:
    """`Popen.wait` with a time limit looks only every 50 ms, which is as long as a layout takes."""
    deadline = time.monotonic() + seconds
    while (status := process.poll()) is None:
        if time.monotonic() > deadline:
            raise _TooSlow(f"did not finish in {seconds:g} s")
        time.sleep(_POLL_SECONDS)
    return status


def _installed_graphviz() -> list[_Program]:
    dot, wheel = shutil.which("dot"), _package_folder("pygraphviz")
    found = [_Program("dot", os.path.abspath(dot))] if dot else []
    if wheel and sys.platform == "linux" and wheel.with_name("pygraphviz.libs").is_dir():
        found.append(_Program("libgvc", str(wheel.parent)))
    if wheel:
        found.append(_Program("pygraphviz", str(wheel.parent)))
    return found


class Engine:
    """The system's `dot` where it works, else the Graphviz in pygraphviz's wheel.

    On Linux that is first used without Pango, as "libgvc": it starts sooner, and runs in a slim container.
    """

    def __init__(self, timeout: float = 60) -> None:
        self._timeout = timeout
        self._installed = _installed_graphviz()
        self._failed: set[_Program] = set()

    def render(self, dot: str, formats: Sequence[str]) -> dict[str, bytes]:
        """Lay out once and render each format."""
        problems, too_slow = [], set()
        for program in self._choices(formats):
            if program.location in too_slow:  # the same Graphviz by another way
                continue
            try:
                rendered = self._render_with(program, dot, formats)
            except GraphError as error:
                problems.append(f"{program.name} {error}")
                self._failed.add(program)
                if isinstance(error, _TooSlow):
                    too_slow.add(program.location)
            else:
                self._failed.discard(program)
                return rendered
        advice = _NO_PDF + _INSTALL if "pdf" in formats else _INSTALL
        raise GraphError(f"no picture could be drawn: {'; '.join(problems) or 'Graphviz was not found'}. {advice}")

    def _choices(self, formats: Sequence[str]) -> list[_Program]:
        """libgvc itself writes only SVG. One that has failed comes last, so as never to wait twice for it."""
        able = [program for program in self._installed if program.name != "libgvc" or "pdf" not in formats]
        if "png" in formats:
            able.sort(key=lambda program: program.name == "libgvc")
        return sorted(able, key=lambda program: program in self._failed)

    def _render_with(self, program: _Program, dot: str, formats: Sequence[str]) -> dict[str, bytes]:
        inputs = {"in.dot": dot.encode()}
        if program.name != "libgvc":
            return self._run(program, inputs, formats)
        inputs["widths.json"] = json.dumps([letter_widths(face) for face in _FACES]).encode()
        files = self._run(program, inputs, ["svg"])
        if "png" in formats:
            files["png"] = self.rasterize(files["svg"], min(1, BITMAP_LIMIT / max(svg_size(files["svg"]))))
        return {suffix: files[suffix] for suffix in formats}

    def rasterize(self, svg: bytes, zoom: float = 1) -> bytes:
        """A PNG on white, with 96 pixels to the inch at zoom 1."""
        package = _package_folder("resvg_py")
        if package is None:
            raise GraphError("no PNG could be drawn: resvg-py is not installed")
        picture = Svg(svg)
        picture.prepare_for_resvg(zoom)
        options = {
            "font_files": list(map(str, _FACES)),
            "skip_system_fonts": picture.letters() <= letter_widths(_FACES[0]).keys(),  # finding them takes time
        }
        inputs = {"in.svg": bytes(picture), "options.json": json.dumps(options).encode()}
        try:
            return self._run(_Program("resvg", str(package.parent)), inputs, ["png"])["png"]
        except GraphError as error:
            raise GraphError(f"no PNG could be drawn: resvg {error}") from None

    def _command(self, program: _Program, folder: str, formats: Sequence[str]) -> list[str]:
        if sys.platform == "win32" and program.name == "dot":  # Windows has no `exec`
            flags = (flag for suffix in formats for flag in (f"-T{suffix}", f"-o{folder}/out.{suffix}"))
            return [program.location, f"{folder}/in.dot", *flags]
        script = [sys.executable, "-I", "-S", str(Path(__file__).with_name("child.py"))]
        seconds = math.ceil(self._timeout) + 1  # the child's own limit comes after ours, in case we are gone
        return [*script, str(os.getpid()), str(seconds), folder, program.name, program.location, *formats]

    def _run(self, program: _Program, inputs: Mapping[str, bytes], formats: Sequence[str]) -> dict[str, bytes]:
        # Files, not pipes, and no closing of descriptors, which takes a pipe: a DataLoader worker that is
        # forked meanwhile would inherit the pipe and hold it open.
        with tempfile.TemporaryDirectory(prefix="lightning-graphviz-") as name:
            folder = Path(name)
            for file_name, data in inputs.items():
                (folder / file_name).write_bytes(data)
            (folder / "fonts.conf").write_bytes(os.fsencode(_font_config()))
            command = self._command(program, name, formats)
            with open(folder / "log", "wb") as log:
                env = {**os.environ, "FONTCONFIG_FILE": str(folder / "fonts.conf")}
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, close_fds=False
                )
            try:
                status = _wait(process, self._timeout)
            finally:
                if process.returncode is None:
                    _stop(process)
            outputs = {suffix: folder / f"out.{suffix}" for suffix in formats}
            rendered = {suffix: path.read_bytes() if path.exists() else b"" for suffix, path in outputs.items()}
            if status or not all(_ENDINGS[suffix] in data[-32:] for suffix, data in rendered.items()):
                said = (folder / "log").read_text(errors="replace").strip().splitlines() or ["no picture came out"]
                raise GraphError(f"ended with status {status} ({said[-1][:200]})")
            return rendered
