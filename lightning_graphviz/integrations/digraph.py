"""The `graphviz.Digraph` that `make_dot` returns: it draws even where there is no `dot` program."""

import inspect
import os
from pathlib import Path
from typing import Any

import graphviz

from ..picture.engine import Engine

_FORMATS = ("svg", "png", "pdf")
_SECONDS = 3600  # `dot` is given no limit, and a complete graph can take minutes


def _by_name(method: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return inspect.signature(method).bind(*args, **kwargs).arguments


class PortableDigraph(graphviz.Digraph):  # type: ignore[misc]
    """With `dot` on the PATH, nothing differs. A notebook's display goes through `pipe`."""

    def pipe(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().pipe(*args, **kwargs)
        except graphviz.ExecutableNotFound:
            options = _by_name(super().pipe, *args, **kwargs)
            suffix = (options.get("format") or self.format).lower()
            if not self._can_draw(suffix, options):
                raise
        data = self._draw(suffix)
        return data.decode(options["encoding"]) if options.get("encoding") else data

    def render(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().render(*args, **kwargs)
        except graphviz.ExecutableNotFound:  # the source has been saved by now
            options = _by_name(super().render, *args, **kwargs)
            path, suffix = self._output(options)
            if not self._can_draw(suffix, options):
                raise
        path.write_bytes(self._draw(suffix))
        if options.get("cleanup"):
            os.remove(self.filepath)
        if options.get("view") or options.get("quiet_view"):
            graphviz.view(path, quiet=bool(options.get("quiet_view")))
        return str(path)

    def _output(self, options: dict[str, Any]) -> tuple[Path, str]:
        """The file that `dot` would have written, and its format."""
        suffix = (options.get("format") or self.format).lower()
        if options.get("outfile") is None:
            return Path(f"{self.filepath}.{suffix}"), suffix
        path = Path(self.directory if options.get("directory") is None else "", options["outfile"])
        named = path.suffix[1:].lower()
        return path, named if named in graphviz.FORMATS else suffix

    def _can_draw(self, suffix: str, options: dict[str, Any]) -> bool:
        is_plain = not (options.get("renderer") or options.get("formatter") or self.renderer or self.formatter)
        return is_plain and suffix in _FORMATS and (options.get("engine") or self.engine) == "dot"

    def _draw(self, suffix: str) -> bytes:
        return Engine(_SECONDS).render(self.source, [suffix])[suffix]
