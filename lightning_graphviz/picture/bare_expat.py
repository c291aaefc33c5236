"""Gives Graphviz a `libexpat.so.1` where the system has none, as in the `python:slim` images. `child.py` runs it.

The wheel's `libgvc` does not load without a library of that name, and reads its HTML labels with it. Python has expat
built in, but `pyexpat` has neither that name nor expat's symbols, only a table of pointers. A wheel that bundles a
library renames it, and a stub of our own would need a compiler or a wheel for each platform. So we write a shared
library that holds no code, only expat's names with the addresses of Python's functions. It is loaded only in the child
process, and only where nothing else could draw.
"""

import ctypes
import pyexpat
import struct
import sys
from ctypes import c_char_p, c_int, c_void_p

_LIBRARY = "libexpat.so.1"
# The first functions of `struct PyExpat_CAPI`, which only ever grows at its end.
_FUNCTIONS = (
    *("ErrorString", "GetErrorCode", "GetCurrentColumnNumber", "GetCurrentLineNumber", "Parse", "ParserCreate_MM"),
    *("ParserFree", "SetCharacterDataHandler", "SetCommentHandler", "SetDefaultHandlerExpand", "SetElementHandler"),
    *("SetNamespaceDeclHandler", "SetProcessingInstructionHandler", "SetUnknownEncodingHandler", "SetUserData"),
)

# From the ELF specification.
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _DYNAMIC = struct.Struct("<IBBHQQ"), struct.Struct("<qQ")
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 3, 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_SONAME = 0, 4, 5, 6, 14
_READ_WRITE, _GLOBAL_FUNCTION, _ABSOLUTE = 6, 0x12, 0xFFF1


class _PythonsExpat(ctypes.Structure):
    _fields_ = (("magic", c_char_p), ("size_and_version", c_int * 4), ("functions", c_void_p * len(_FUNCTIONS)))


def _pythons_functions() -> dict[str, int]:
    unwrap = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = _PythonsExpat.from_address(unwrap(vars(pyexpat)["expat_CAPI"], b"pyexpat.expat_CAPI"))
    return {f"XML_{name}": address for name, address in zip(_FUNCTIONS, table.functions)}


def _create_parser(encoding: bytes | None) -> int | None:
    """Python offers only the longer form of this one."""
    create = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_void_p, c_void_p)(_pythons_functions()["XML_ParserCreate_MM"])
    parser: int | None = create(encoding, None, None)
    return parser


_CREATE_PARSER = ctypes.CFUNCTYPE(c_void_p, c_char_p)(_create_parser)  # it must outlive the layout


def _tables(functions: dict[str, int]) -> dict[int, bytes]:
    names, symbols = f"\0{_LIBRARY}\0".encode(), bytes(_SYMBOL.size)
    for name, address in functions.items():
        symbols += _SYMBOL.pack(len(names), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        names += f"{name}\0".encode()
    count = len(functions)
    one_bucket = [1, count + 1, count, 0, *range(count)]  # it holds the last symbol, and each leads to the one before
    return {_DT_SYMTAB: symbols, _DT_HASH: struct.pack(f"<{len(one_bucket)}I", *one_bucket), _DT_STRTAB: names}


def _shared_library(functions: dict[str, int]) -> bytes:
    """A header, three segments, the list of the tables, and the tables."""
    tables = _tables(functions)
    list_start, list_size = _HEADER.size + 3 * _SEGMENT.size, (len(tables) + 2) * _DYNAMIC.size
    entries, end = [(_DT_SONAME, 1)], list_start + list_size
    for tag, table in tables.items():
        entries.append((tag, end))
        end += len(table)
    with open(sys.executable, "rb") as python:
        identity, _, machine, *_ = _HEADER.unpack(python.read(_HEADER.size))
    parts = [
        _HEADER.pack(identity, _ET_DYN, machine, 1, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, end, end, 0x10000),
        _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, list_start, list_start, list_start, list_size, list_size, 8),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
        *(_DYNAMIC.pack(*entry) for entry in [*entries, (_DT_NULL, 0)]),
        *tables.values(),
    ]
    return b"".join(parts)


def load_stand_in() -> None:
    """It is written to the current folder. Once it is loaded, the loader takes it for the system's."""
    functions = {**_pythons_functions(), "XML_ParserCreate": ctypes.cast(_CREATE_PARSER, c_void_p).value or 0}
    with open(_LIBRARY, "wb") as file:
        file.write(_shared_library(functions))
    ctypes.CDLL(f"./{_LIBRARY}")
