"""All quoting for DOT, so that a user's text stays text."""

import html

from ..values.text import printable


def escape(label: str) -> str:
    """Keep Graphviz from reading `\\N` or `&lt;` in a label. Line breaks stay."""
    if not label.isprintable():
        label = "\n".join(map(printable, label.split("\n")))
    return label.replace("\\", "\\\\").replace("&", "&amp;")


def quote(text: str) -> str:
    r"""An id or a label as a DOT string.

    >>> print(quote('say "\\N" & go'))
    "say \"\\N\" &amp; go"
    """
    return '"' + escape(text).replace('"', '\\"') + '"'


def tooltip(text: str) -> str:
    """Graphviz reads a tooltip's backslashes twice."""
    return quote(text.replace("\\", "\\\\"))


def markup(text: str) -> str:
    r"""Text inside an HTML-like label.

    >>> print(markup("<b>\\G"))
    &lt;b&gt;\\G
    """
    return html.escape(printable(text).replace("\\", "\\\\"), quote=False).replace("]", "&#93;") or " "
