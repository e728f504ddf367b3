"""How the report's tables and charts name and print each column."""

import polars as pl

_TIMES, _SHARE, _LENGTH = "{:.2f}x", "{:.1%}", "{:.2f}"
_COLUMNS = {
    "speedup": ("speed-up", _TIMES),
    "tokens_per_s": ("tokens/s", "{:.1f}"),
    "cycles_per_1k": ("cycles per 1K tokens", "{:.0f}"),
    "ms_per_cycle": ("ms per cycle", "{:.1f}"),
    "mean_accepted": ("accepted per cycle", _LENGTH),
    "mean_drafted": ("drafted per cycle", _LENGTH),
    "cache_share": ("cycles from the cache", _SHARE),
    "cache_token_share": ("tokens from the cache", _SHARE),
    "drafter_token_share": ("from a model drafter", _SHARE),
    "recycling_token_share": ("from Token Recycling", _SHARE),
    "text_token_share": ("from the text model", _SHARE),
    "cycle_share": ("share of cycles", _SHARE),
    "identical_to_greedy": ("identical", "{:.0%}"),
    "prompt_tokens": ("prompt tokens", "{:,.0f}"),
    "repeated": ("repeated 3-token runs", _SHARE),
    "symbols": ("brackets and delimiters", _SHARE),
    "line_breaks": ("line breaks", _SHARE),
    "count": ("drafts", "{:,}"),
    "oracle_share": ("oracle share", _SHARE),
    "selected_share": ("selected share", _SHARE),
    "precision": ("precision", _SHARE),
    "recall": ("recall", _SHARE),
    "threshold": ("predicted length that selects a draft", "{:g}"),
    "average_precision": ("average precision", "{:.3f}"),
}


def title(column: str) -> str:
    return _COLUMNS.get(column, (column,))[0]


def printed(column: str, value: object) -> str:
    if value is None:
        return "\N{EN DASH}"
    plain = _TIMES if isinstance(value, float) else "{}"  # a method's column holds speed-ups
    return _COLUMNS.get(column, ("", plain))[1].format(value)


def is_number(table: pl.DataFrame, column: str) -> bool:
    return table.schema[column] != pl.String
