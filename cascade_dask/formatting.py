"""How values are written for people: in sentences, on the command line, in notebooks and in reports."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from html import escape
from itertools import islice
from typing import Any

_MOST_NAMES = 10


def cell_text(value: Any) -> str:
    """A value as the cell of a table. A list is a shape, as in 4×64×64."""
    if isinstance(value, list | tuple):
        return "×".join(f"{n:.6g}" if isinstance(n, float) else str(n) for n in value)
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else str(value)


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 object" or "2,000 objects"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def some_names(names: Collection[str]) -> str:
    """The first few of `names`, and how many more there are."""
    shown = ", ".join(islice(names, _MOST_NAMES))
    return shown if len(names) <= _MOST_NAMES else f"{shown} and {len(names) - _MOST_NAMES:,} more"


def duration(seconds: float) -> str:
    """A time in seconds, minutes or hours."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.2g} s"


def share_text(share: float) -> str:
    """A share with three decimals, or as many as it takes not to look like 1."""
    decimals = max(3, math.ceil(-math.log10(1 - share))) if share < 1 else 3
    return f"{share:.{decimals}f}"


def percent_text(share: float) -> str:
    """A share as a percentage with three digits."""
    if 0 < share < 1e-6:
        return "< 0.0001%"
    return f"{100 * share:.3g}%"


def number_text(value: float) -> str:
    """A measurement with three or four digits, and no exponent for everyday sizes."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def recall_text(audit: Mapping[str, Any]) -> str | None:
    """An audit's estimate of recall with its 95% interval, or None if there was no audit."""
    if audit.get("recall_high") is None:
        return None
    return f"{share_text(audit['recall'])} ({share_text(audit['recall_low'])} to {share_text(audit['recall_high'])})"


def audit_text(audit: Mapping[str, Any]) -> str:
    """What an audit did and found. The interval comes first, since a small sample says little."""
    if not audit["blocks_skipped"]:
        return "No block was skipped that could hold an object, so none was missed."
    missed = audit["missed_objects"]
    found = f"{counted(missed, 'missed object')} there" if missed else "no missed object there"
    if audit["missed_estimate"] > missed:
        found += f", which suggests about {audit['missed_estimate']:,.0f} in all"
    low, high, likely = (share_text(audit[key]) for key in ("recall_low", "recall_high", "recall"))
    recall = likely if low == high else f"from {low} to {high} (95% interval), and estimated at {likely}"
    return (
        f"The last stage also ran on {audit['blocks']:,} of the {audit['blocks_skipped']:,} skipped blocks, and found "
        f"{found}. Recall against a dense run is {recall}."
    )


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], notes: Iterable[str] = ()) -> str:
    """A table for a notebook, in the notebook's own style. Every value is escaped."""
    body = "".join(_html_row("td", row) for row in rows)
    table = f"<table><thead>{_html_row('th', header)}</thead><tbody>{body}</tbody></table>"
    below = "".join(f"<p>{escape(note)}</p>" for note in notes)
    # The classes keep MathJax from taking a path's dollar signs for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>{table}{below}</div>'


def _html_row(tag: str, values: Sequence[Any]) -> str:
    cells = "".join(f"<{tag}>{escape(cell_text(value))}</{tag}>" for value in values)
    return f"<tr>{cells}</tr>"
