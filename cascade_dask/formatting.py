"""Short tables for notebooks, and the way that values are written in any table."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any


def cell_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "×".join(f"{n:.6g}" if isinstance(n, float) else str(n) for n in value)
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else str(value)


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.2g} s"


def share_text(share: float) -> str:
    """Three decimals, or as many as it takes not to look like 1."""
    return f"{share:.{max(3, math.ceil(-math.log10(1 - share))) if share < 1 else 3}f}"


def recall_text(audit: Mapping[str, Any]) -> str | None:
    """The estimate with its 95% interval, if there was an audit."""
    if audit.get("recall_high") is None:
        return None
    return "{} ({} to {})".format(*(share_text(audit[key]) for key in ("recall", "recall_low", "recall_high")))


def audit_text(audit: Mapping[str, Any]) -> str:
    """What an audit did and found. The interval comes first, since a small sample says little."""
    if not audit["blocks_skipped"]:
        return "No block was skipped that could hold an object, so none was missed."
    missed = audit["missed_objects"]
    found = f"{missed:,} missed object{'s' * (missed > 1)} there" if missed else "no missed object there"
    if audit["missed_estimate"] > missed:
        found += f", which suggests about {audit['missed_estimate']:,.0f} in all"
    low, high, likely = (share_text(audit[key]) for key in ("recall_low", "recall_high", "recall"))
    recall = likely if low == high else f"from {low} to {high} (95% interval), and estimated at {likely}"
    return (
        f"The last stage also ran on {audit['blocks']:,} of the {audit['blocks_skipped']:,} skipped blocks, and found "
        f"{found}. Recall against a dense run is {recall}."
    )


def html_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], notes: Iterable[str] = ()) -> str:
    """Everything is taken as text. The notebook's own style applies."""

    def row(tag: str, values: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell_text(value))}</{tag}>" for value in values) + "</tr>"

    table = f"<table><thead>{row('th', header)}</thead><tbody>{''.join(row('td', r) for r in rows)}</tbody></table>"
    below = "".join(f"<p>{escape(note)}</p>" for note in notes)
    # The classes keep MathJax from taking a path's dollar signs for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>{table}{below}</div>'
