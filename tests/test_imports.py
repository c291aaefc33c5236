"""The rules on imports in docs/architecture.md, read from the source so that late imports count too."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import pytest

import lightning_graphviz

PACKAGE = Path(lightning_graphviz.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))}

# Each may import from itself and from the layers before its own.
LAYERS = [
    {"values"},
    {"capture", "storage", "findings", "picture"},
    {"compare"},
    {"outputs"},
    {"monitor"},
    {"integrations"},
    {"callback.py", "cli.py"},
    {"__init__.py", "__main__.py"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}

TRAINING_LIBRARIES = {"torch", "pytorch_lightning", "lightning", "lightning_fabric", "transformers", "accelerate"}
MAY_IMPORT_TORCH = {"capture", "integrations", "callback.py"}

HOME_OF_PRIVATE_API = "capture/private.py"
PRIVATE_MODULE = re.compile(r"torch(\.\w+)*\._(?!_)[\w.]+")
PRIVATE_ATTRIBUTE = re.compile(
    r"_(raw_)?saved_\w*|_(get_)?sequence_nr|_input_metadata|_base|_version|_modules|_parameters|_buffers"
    r"|_(forward|backward|post_accumulate_grad)_\w*hooks|_local_tensor|_orig_mod|_execution_engine"
)


class Import(NamedTuple):
    importer: str  # a file, as a key of SOURCES
    imported: str


def top(file):
    return file.partition("/")[0]


def imported_names(file, node):
    """The full dotted name of each thing that a statement imports."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    package = [PACKAGE.name, *file.split("/")][: -node.level] if node.level else []
    return [".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names]


def file_of(name, sources):
    """Our file that a dotted name lies in, or None if it is another library's."""
    library, *parts = name.split(".")
    if library != PACKAGE.name:
        return None
    for length in range(len(parts), 0, -1):
        stem = "/".join(parts[:length])
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if file in sources:
                return file
    return "__init__.py"


def own_imports(sources):
    for file, source in sources.items():
        for node in ast.walk(ast.parse(source)):
            for name in imported_names(file, node):
                if imported := file_of(name, sources):
                    yield Import(file, imported)


def against_the_layers(sources):
    return {
        (importer, imported)
        for importer, imported in own_imports(sources)
        if top(importer) != top(imported) and LEVEL[top(imported)] >= LEVEL[top(importer)]
    }


def cycle(sources):
    """A cycle among the files and packages of any one folder. Every cycle of files makes one."""
    needs = defaultdict(set)
    for importer, imported in own_imports(sources):
        folder = ""
        for ours, theirs in zip(importer.split("/"), imported.split("/")):
            if ours != theirs:
                needs[folder + ours].add(folder + theirs)
                break
            folder += f"{ours}/"
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


def training_libraries_in(file, source):
    names = (name for node in ast.walk(ast.parse(source)) for name in imported_names(file, node))
    return {name.partition(".")[0] for name in names} & TRAINING_LIBRARIES


def private_api_in(file, source):
    """As an import, an attribute, or a string such as `getattr` takes. What is on `self` is our own."""
    names = []
    for node in ast.walk(ast.parse(source)):
        names += imported_names(file, node)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names += [node.attr, ast.unparse(node)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.append(node.value)
    return {name for name in names if PRIVATE_MODULE.fullmatch(name) or PRIVATE_ATTRIBUTE.fullmatch(name)}


def test_imports_run_towards_the_values():
    assert against_the_layers(SOURCES) == set()


def test_no_files_or_packages_import_each_other():
    assert cycle(SOURCES) == set()


def test_only_capture_and_integrations_import_torch_or_a_trainer():
    others = {file: source for file, source in SOURCES.items() if top(file) not in MAY_IMPORT_TORCH}
    assert [file for file, source in others.items() if training_libraries_in(file, source)] == []


def test_capture_knows_no_trainer():
    files = [file for file in SOURCES if top(file) == "capture"]
    assert [file for file in files if training_libraries_in(file, SOURCES[file]) - {"torch"}] == []


def test_torchs_private_api_is_used_in_one_file():
    found = {file: names for file, source in SOURCES.items() if (names := private_api_in(file, source))}
    assert found.pop(HOME_OF_PRIVATE_API)
    assert found == {}


def test_a_late_import_is_seen():
    source = "class Graph:\n  def draw(self):\n    from ..picture import draw"
    assert against_the_layers({"values/graph.py": source, "picture/__init__.py": ""})


def test_a_cycle_between_packages_is_seen_where_the_files_have_none():
    sources = {
        "outputs/a/one.py": "from ..b import two",
        "outputs/b/two.py": "",
        "outputs/b/three.py": "def late():\n  import lightning_graphviz.outputs.a.one",
    }
    assert cycle(sources) == {"outputs/a", "outputs/b"}


@pytest.mark.parametrize(
    "source", ["torch._C", "from torch import _dynamo", "torch.autograd._x", "fn._saved_self", "getattr(x, '_base')"]
)
def test_private_api_is_seen_however_it_is_spelled(source):
    assert private_api_in("capture/walk.py", source)
