"""`nox` runs the tests on the oldest versions admitted and on the newest Python; the others run on request."""

import shutil
from pathlib import Path

import nox

# The floors of pyproject.toml. TensorBoard before 2.21 needs pkg_resources, and these builds NumPy 1.
OLDEST = [
    "torch==2.4.0",
    "pytorch-lightning==2.2.0",
    "lightning==2.2.0",
    "tensorboard==2.16.2",
    "graphviz==0.20",
    "fsspec==2023.5.0",
    "charset-normalizer==3.0.1",
    "fonttools==4.38.0",
    "msgspec==0.18.5",
    "executing==2.1.0",
    "werkzeug==2.2.0",
    "pygraphviz==2.0.4",
    "resvg-py==0.3.2",
    "numpy<2",
    "protobuf<5",
    "setuptools<81",
    "transformers<4.47",
    "peft<0.14",
    "jsonargparse<4.30",
    "rich<14.1",
]
REAL_PROJECTS = "tests/system/real_projects"
TORCH_OF_REAL_PROJECTS = "torch==2.13.0"
NEEDED_TO_RENDER = ("charset-normalizer", "fonttools", "fsspec", "msgspec", "pygraphviz", "resvg-py")
A_CAPTURE = "tests/data/devices/attention-learned-mask.cpu.json"


def run_tests(session: nox.Session, *pins: str) -> None:
    session.install("-e", ".[test]", *pins)
    session.run("pytest", "-n", "2", *session.posargs)


@nox.session(python="3.10")
def oldest(session: nox.Session) -> None:
    run_tests(session, *OLDEST)


@nox.session(python="3.13")
def newest(session: nox.Session) -> None:
    run_tests(session)


@nox.session(python="3.11", default=False)
def real_projects(session: nox.Session) -> None:
    """Train models of other packages, with and without the callback (docs/reference/real-projects.md)."""
    session.install(TORCH_OF_REAL_PROJECTS)  # first, so that no package brings a torch of its own choice
    session.install("-e", ".", "-r", f"{REAL_PROJECTS}/requirements.txt", TORCH_OF_REAL_PROJECTS)
    own_settings = ["-c", f"{REAL_PROJECTS}/pytest.ini"]  # without them, pytest would take the main ones
    quiet = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    session.run("pytest", *own_settings, REAL_PROJECTS, *session.posargs, env=quiet)


@nox.session(python="3.11", default=False)  # the Python of Debian 12
def slim_root(session: nox.Session) -> None:
    """Draw a capture, ours or the one named, in a Debian that has only Python. Needs root and debootstrap."""
    root = Path(session.create_tmp(), "root").resolve()
    if not (root / "usr/bin/python3").exists():
        session.run("debootstrap", "--variant=minbase", "--include=python3", "bookworm", str(root), external=True)
    for unwanted in ("bin/dot", "lib/*/libglib-*", "lib/*/libX11*", "share/fonts"):
        if any((root / "usr").glob(unwanted)):
            session.error(f"the root is not minimal: it has {unwanted}")
    site = root / "usr/local/lib/python3.11/dist-packages"
    pins = [pin for pin in OLDEST if pin.startswith(NEEDED_TO_RENDER)]
    session.install("--upgrade", "--no-deps", "--target", str(site), ".", *pins)
    shutil.copy(session.posargs[0] if session.posargs else A_CAPTURE, root / "capture.json")
    for picture in ("picture.svg", "picture.png"):
        render = ["/usr/bin/python3", "-I", "-m", "lightning_graphviz", "render", "/capture.json", "-o", picture]
        session.run("chroot", str(root), *render, external=True)
        session.log(f"drew {root / picture}")
