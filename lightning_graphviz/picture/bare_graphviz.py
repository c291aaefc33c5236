"""Lays out `in.dot` as `out.svg` with the core libraries of pygraphviz's Linux wheel. `child.py` runs it.

Importing pygraphviz would also load Pango, which needs glib and X11. In its place, a plugin of ours measures the text.
The structures are those of Graphviz's `textspan.h` and `gvplugin.h`.
"""

import ctypes
import json
import os
import sys
from ctypes import POINTER, Structure, addressof, c_bool, c_char_p, c_double, c_int, c_uint, c_void_p

_TEXT_LAYOUT = 2  # a kind of plugin
_BOLD = 1  # a font's flag
# At size 1:
_LINE_HEIGHT, _ASCENT, _CENTRE_LINE = 1.25, 0.93, 0.1
_UNKNOWN_WIDTH, _MONOSPACE_WIDTH = 1.0, 0.61


class _Font(Structure):
    _fields_ = (("name", c_char_p), ("color", c_char_p), ("alias", c_void_p), ("size", c_double), ("flags", c_uint))


class _TextSpan(Structure):
    _fields_ = (
        ("text", c_char_p),
        ("font", POINTER(_Font)),
        ("layout", c_void_p),
        ("free_layout", c_void_p),
        ("ascent", c_double),
        ("centre_line", c_double),
        ("width", c_double),
        ("height", c_double),
    )


class _Plugin(Structure):
    _fields_ = (("id", c_int), ("type", c_char_p), ("quality", c_int), ("engine", c_void_p), ("features", c_void_p))


class _PluginsOfKind(Structure):
    _fields_ = (("kind", c_int), ("plugins", POINTER(_Plugin)))


class _PluginLibrary(Structure):
    _fields_ = (("name", c_char_p), ("kinds", POINTER(_PluginsOfKind)))


class _Symbol(Structure):
    _fields_ = (("name", c_char_p), ("address", c_void_p))


_Measurer = ctypes.CFUNCTYPE(c_bool, POINTER(_TextSpan), c_void_p)


def _measure(span: _TextSpan, regular: dict[str, float], bold: dict[str, float]) -> bool:
    font, text = span.font.contents, span.text.decode(errors="replace")
    widths = bold if font.flags & _BOLD else regular
    width = sum(widths.get(letter, _UNKNOWN_WIDTH) for letter in text)
    if b"mono" in font.name.lower():  # a browser has such a font, and our PNG may have only Roboto
        width = max(width, _MONOSPACE_WIDTH * len(text))
    span.layout = span.free_layout = None
    span.width, span.height = width * font.size, _LINE_HEIGHT * font.size
    span.ascent, span.centre_line = _ASCENT * font.size, _CENTRE_LINE * font.size
    return True


def _load(folder: str, name: str) -> ctypes.CDLL:
    (file,) = (file for file in os.listdir(folder) if file.startswith(f"lib{name}-"))
    return ctypes.CDLL(os.path.join(folder, file))


def _bundled_plugin(folder: str, name: str) -> _Symbol:
    symbol = f"gvplugin_{name}_LTX_library"
    return _Symbol(symbol.encode(), addressof(_PluginLibrary.in_dll(_load(folder, f"gvplugin_{name}"), symbol)))


def run(folder: str) -> None:
    with open("widths.json") as file:
        regular, bold = json.load(file)
    # Graphviz keeps only the addresses of these, so they stay in this frame. Each array ends with an empty entry.
    measure = _Measurer(lambda span, _: _measure(span.contents, regular, bold))
    plugins = (_Plugin * 2)(_Plugin(type=b"textlayout", engine=addressof(measure)))
    kinds = (_PluginsOfKind * 2)(_PluginsOfKind(_TEXT_LAYOUT, plugins))
    ours = _PluginLibrary(b"roboto", kinds)
    symbols = (_Symbol * 4)(
        _bundled_plugin(folder, "core"),
        _bundled_plugin(folder, "dot_layout"),
        _Symbol(b"gvplugin_roboto_LTX_library", addressof(ours)),
    )

    gvc, cgraph = _load(folder, "gvc"), _load(folder, "cgraph")
    gvc.gvContextPlugins.restype = cgraph.agmemread.restype = c_void_p
    context = c_void_p(gvc.gvContextPlugins(symbols, False))
    with open("in.dot", "rb") as source:
        graph = c_void_p(cgraph.agmemread(source.read()))
    if not graph:
        sys.exit("the DOT could not be read")
    if gvc.gvLayout(context, graph, b"dot") or gvc.gvRenderFilename(context, graph, b"svg", b"out.svg"):
        sys.exit("the layout failed")
