"""Pictures with nothing but what pip installs. `nox -s slim_root` checks the same in a real minimal system."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import graphviz
import pytest
import torch
from helpers import svg_text
from PIL import Image, ImageFont, ImageOps

from lightning_graphviz import GraphError, make_dot
from lightning_graphviz.picture import engine
from lightning_graphviz.picture.engine import Engine, font_files, letter_widths

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the wheel's libraries are used alone only on Linux")


@pytest.fixture(autouse=True)
def slim(monkeypatch):
    """No `dot`, no system font, and no pygraphviz that can be imported."""
    (libraries,) = (program for program in engine._installed_graphviz() if program.name == "libgvc")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(engine, "_FONT_FOLDERS", [])
    monkeypatch.setattr(engine, "_installed_graphviz", lambda: [libraries])
    return libraries


def ink(png):
    return ImageOps.invert(Image.open(io.BytesIO(png)).convert("L"))


def lettered(text):
    body = f'<text x="9" y="30" font-size="30" font-family="Roboto">{text}</text>'
    return (
        f'<svg width="72pt" height="36pt" viewBox="0 0 96 48" xmlns="http://www.w3.org/2000/svg">{body}</svg>'.encode()
    )


@pytest.mark.parametrize("face", ["Roboto-Regular.ttf", "Roboto-Bold.ttf"])
def test_letters_are_as_wide_as_freetype_finds_them(face):
    widths = letter_widths(font_files()[face])
    font = ImageFont.truetype(font_files()[face], 2048, layout_engine=ImageFont.Layout.BASIC)
    for letter in "iW_ 0éжΣ×·−…÷–—":
        assert widths[letter] * 2048 == pytest.approx(font.getlength(letter), abs=1)
    assert "→" not in widths


@pytest.mark.parametrize("text", ["W" * 30, "i" * 60, "<B>layers.0–31 · Жизнь ×32</B>", "a → b ← c → d"])
def test_text_fills_its_box_and_stays_inside(text):
    dot = f"digraph {{ pad=0.5 a [shape=plain fontname=Roboto label=<{text}>] }}"
    picture = ink(Engine().render(dot, ["png"])["png"])
    left, _, right, _ = picture.getbbox()
    pad = 48
    assert pad - 1 <= left < right <= picture.width - pad + 1
    assert right - left > 0.9 * (picture.width - 2 * pad)


def test_a_png_has_96_pixels_to_the_inch_and_a_white_ground():
    for zoom, size in [(1, (96, 48)), (1.5, (144, 72))]:
        picture = Image.open(io.BytesIO(Engine().rasterize(lettered("a"), zoom)))
        assert (picture.size, picture.convert("RGBA").getpixel((0, 0))) == (size, (255, 255, 255, 255))


@pytest.mark.parametrize("arrow", "→←")
def test_an_arrow_has_its_head_at_the_right_end(arrow):
    picture = ink(Engine().rasterize(lettered(arrow)))
    picture = picture.crop(picture.getbbox())
    if arrow == "←":
        picture = ImageOps.mirror(picture)
    _, top, _, bottom = picture.crop((0, 0, picture.width // 4, picture.height)).getbbox()
    assert bottom - top < picture.height / 3  # the tail is a thin line


def test_what_resvg_cannot_draw_is_an_error(monkeypatch):
    with pytest.raises(GraphError, match="no PNG could be drawn: resvg ended"):
        Engine().rasterize(lettered("a"), zoom=0)
    with pytest.raises(GraphError, match="an SVG that cannot be read"):
        Engine().rasterize(b"<svg")
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    with pytest.raises(GraphError, match="not installed"):
        Engine().rasterize(lettered("a"))


def test_html_labels_are_read_with_pythons_own_expat(slim):
    Path("in.dot").write_text("digraph { a [label=<<B>x &amp; y</B>>] }")
    Path("widths.json").write_text(json.dumps([{}, {}]))
    script = (
        f"import sys; sys.path.append({str(Path(engine.__file__).parent)!r}); import bare_expat, bare_graphviz; "
        f"bare_expat.load_stand_in(); bare_graphviz.run({slim.location + '/pygraphviz.libs'!r})"
    )
    subprocess.run([sys.executable, "-I", "-S", "-c", script], check=True)
    assert "x & y" in svg_text(Path("out.svg").read_bytes())


def test_make_dot_draws_without_dot():
    w = torch.ones(2, requires_grad=True)
    drawing = make_dot(w.sin(), {"w": w})
    assert "SinBackward0" in drawing._repr_mimebundle_()["image/svg+xml"]
    assert drawing.pipe("png").startswith(b"\x89PNG")
    assert drawing.render("graph", directory="out", format="svg", cleanup=True) == "out/graph.svg"
    assert make_dot(w.sin()).render(outfile="out/b.svg") == "out/b.svg"
    assert sorted(path.name for path in Path("out").iterdir()) == ["b.gv", "b.svg", "graph.svg"]
    assert re.search("<svg.*SinBackward0", Path("out/graph.svg").read_text(), re.DOTALL)
    with pytest.raises(GraphError, match=r"A PDF needs.*apt-get install graphviz"):
        drawing.render("graph")
    with pytest.raises(graphviz.ExecutableNotFound):
        drawing.pipe("svg", engine="neato")
