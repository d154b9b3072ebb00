"""Pygments for the listings, with the two lexers that it lacks."""

from typing import Any, ClassVar

import pygments
from markupsafe import Markup
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer, RegexLexer, inherit
from pygments.lexers.asm import GasLexer, LlvmLexer
from pygments.lexers.ptx import PtxLexer
from pygments.token import Comment, Keyword, Name, Number, Text

from hlokiln.format.targets import COMPUTE_CAPABILITIES


class _HloLexer(RegexLexer):
    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"//.*", Comment),
            (r"(HloModule|ENTRY|ROOT)\b", Keyword),
            (r"%[\w.-]+", Name.Variable),
            (r"[a-z]\w*\[[\d,]*\]", Keyword.Type),
            (r"[a-z][\w.-]*(?=\(| \{)", Name.Function),
            (r"[a-z]\w*(?==)", Name.Attribute),
            (r"-?(\d[\d.]*(e[+-]?\d+)?|inf|nan)\b", Number),
            (r"[\w.]+|\s+|.", Text),
        ]
    }


class _ArmLexer(GasLexer):
    """To GasLexer, `#` begins a comment, and there are no brackets."""

    tokens: ClassVar[dict[str, list[Any]]] = {
        "instruction-args": [(r"#-?[\w.]+", Number), (r"[\[\]!]", Text), inherit],
    }


def lexer(part: str, target: str) -> type[Lexer]:
    if part != "asm":
        return LlvmLexer if part == "llvm" else _HloLexer
    return PtxLexer if target in COMPUTE_CAPABILITIES else _ArmLexer if target == "aarch64" else GasLexer


def highlight(lines: list[str], language: type[Lexer]) -> list[Markup]:
    """Each line as HTML, in which Pygments has escaped the text."""
    html: str = pygments.highlight("\n".join(lines) + "\n", language(stripnl=False), HtmlFormatter(nowrap=True))
    return [Markup(line) for line in html.split("\n")[: len(lines)]]
