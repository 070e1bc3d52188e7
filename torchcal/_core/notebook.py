"""HTML for a notebook. Every cell is escaped, since the names of classes and segments are users' text."""

import html
from collections.abc import Iterable, Sequence

# MathJax would otherwise typeset what lies between two dollar signs.
_PLAIN = 'class="tex2jax_ignore mathjax_ignore"'


def table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body, title = "".join(line("td", row) for row in rows), f"<caption>{html.escape(caption)}</caption>" * bool(caption)
    return f"<table {_PLAIN}>{title}<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(f'<p {_PLAIN} style="white-space: pre-wrap">{html.escape(text)}</p>' for text in texts)
