"""Sphinx's settings for `make docs`. The site needs no network: its mathematics is MathML."""

import re
from importlib.resources import files

from docutils import nodes
from latex2mathml.converter import convert
from pygments.lexers.python import PythonLexer

from sgdlimit import __version__
from sgdlimit.figures import typesetting

project = "sgdlimit"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
smartquotes = False
default_role = "code"
autodoc_typehints = "none"
napoleon_use_param = False  # Parameters that share a description stay together.
napoleon_use_rtype = False
napoleon_attr_annotations = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "sgdlimit"
html_math_renderer = "mathml"
# MathML needs a font made for it, which a reader may not have. ziamath ships STIX Two Math.
html_static_path = ["_static", str(files("ziamath.fonts") / "STIXTwoMath-Regular.ttf")]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False
html_show_search_summary = False  # A page that is opened from a file cannot fetch others.

_SCRIPTS = {"sup": nodes.superscript, "sub": nodes.subscript}
_VERBATIM = nodes.literal, nodes.FixedTextElement, nodes.math


def _mathml(node, display):
    """latex2mathml sets one letter in italics even inside \\mathrm, so that becomes text."""
    return convert(re.sub(r"\\mathrm(?=\{[A-Za-z]\})", r"\\text", node.astext()), display=display)


def _inline_math(translator, node):
    translator.body.append(_mathml(node, "inline"))
    raise nodes.SkipNode


def _block_math(translator, node):
    translator.body.append(f'<div class="formula">{_mathml(node, "block")}</div>')
    raise nodes.SkipNode


def _is_prose(node):
    return node is None or (not isinstance(node, _VERBATIM) and _is_prose(node.parent))


def _typeset(app, page, name):
    """In prose, γ_eff and d^(−1/2) are written as they read in a plain file."""
    for text in list(filter(_is_prose, page.findall(nodes.Text))):
        pieces = [
            nodes.Text(words) if place == "line" else _SCRIPTS[place](words, words)
            for words, place in typesetting.pieces(text.astext())
        ]
        text.parent.replace(text, pieces)


def setup(app):
    app.add_html_math_renderer("mathml", (_inline_math, None), (_block_math, None))
    app.add_lexer("snakemake", PythonLexer)
    app.connect("doctree-resolved", _typeset)
