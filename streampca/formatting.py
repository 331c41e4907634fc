"""Formatting counts, sizes, lists and user-supplied text for display."""

import math
from collections.abc import Iterable, Sequence
from html import escape


def escape_unprintable(text: str, max_length: int | None = None) -> str:
    """Escape control characters, which a terminal would interpret, and truncate the text."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if max_length is None or len(text) <= max_length:
        return text
    # Long names usually differ in their prefix or suffix.
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_html_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def format_row(tag: str, cells: Sequence[str]) -> str:
        formatted = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(formatted)}</tr>" if cells else ""

    # The classes keep a notebook from typesetting a name such as $x$.
    body = format_row("th", header) + "".join(format_row("td", row) for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'


def format_list(items: Sequence[object], max_items: int = 5) -> str:
    """Join the first ``max_items`` items, and count the rest."""
    formatted = ", ".join(str(item) for item in items[:max_items])
    return (
        formatted if len(items) <= max_items else f"{formatted} and {len(items) - max_items:,} more"
    )


def format_bytes(size: float) -> str:
    power = min(max(int(math.log10(max(size, 1)) // 3), 0), 5)
    return f"{size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
