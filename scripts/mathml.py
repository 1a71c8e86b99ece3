"""A Sphinx extension that writes formulas as MathML, which a browser shows with no network."""

import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

SLASH_OR_BAR = re.compile(r"<mo([^>]*>&#x000(?:2F|7C);</mo>)")
FUNCTION = re.compile(r"<mi>(cos|exp|log|sin)</mi>")


def to_mathml(tex: str, display: str) -> str:
    """With TeX's spacing: none around a slash or a bar, and a little around a function's name."""
    mathml = SLASH_OR_BAR.sub(r'<mo lspace="0" rspace="0"\1', convert(tex, display=display))
    return FUNCTION.sub(r'<mo lspace="0.1em" rspace="0.1em">\1</mo>', mathml)


def attach_punctuation(_: Sphinx, page: nodes.document, __: str) -> None:
    """Moves a comma or a full stop into the formula before it, or it could start a line."""
    for formula in list(page.findall(nodes.math)):
        after = formula.next_node(descend=False, siblings=True)
        if isinstance(after, nodes.Text) and after.startswith(tuple(",.:;?")):
            formula += nodes.Text(rf"\text{{{after[0]}}}")
            formula.parent[formula.parent.index(formula) + 1] = nodes.Text(after[1:])


def write_inline(writer: HTML5Translator, formula: nodes.math) -> None:
    writer.body.append(to_mathml(formula.astext(), "inline"))
    raise nodes.SkipNode


def write_block(writer: HTML5Translator, formula: nodes.math_block) -> None:
    writer.body.append(f'<div class="math">{to_mathml(formula.astext(), "block")}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("doctree-resolved", attach_punctuation)
    app.add_html_math_renderer("mathml", (write_inline, None), (write_block, None))
    return {"parallel_read_safe": True, "parallel_write_safe": True}
