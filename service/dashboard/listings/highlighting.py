"""Highlights listings with Pygments, and adds the lexers that Pygments lacks: HLO and AArch64 assembly."""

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
    """Adds AArch64's operands to GasLexer, which takes `#16` for a comment and does not know `[sp]!`."""

    tokens: ClassVar[dict[str, list[Any]]] = {
        "instruction-args": [(r"#-?[\w.]+", Number), (r"[\[\]!]", Text), inherit],
    }


def lexer(part: str, target: str) -> type[Lexer]:
    """Return the lexer for the listing `part` of an artifact for `target`."""
    if part != "asm":
        return LlvmLexer if part == "llvm" else _HloLexer
    return PtxLexer if target in COMPUTE_CAPABILITIES else _ArmLexer if target == "aarch64" else GasLexer


def highlight(lines: list[str], language: type[Lexer]) -> list[Markup]:
    """Return each line as HTML. Pygments escapes the text, so the result is safe to put in a page."""
    html: str = pygments.highlight("\n".join(lines) + "\n", language(stripnl=False), HtmlFormatter(nowrap=True))
    return [Markup(line) for line in html.split("\n")[: len(lines)]]
