"""Tables of mean scores as text, Markdown and LaTeX."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from .labels import format_score_title, format_value

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # both are arguments of \\
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
# An underscore between letters or digits is not markup.
MARKDOWN_PUNCTUATION = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")
MARKDOWN_ENTITY_CHARACTERS = re.compile(r"[&<>$~:@{]")  # which not every dialect lets \ escape


def format_estimate(mean: float, standard_error: float, digits: int = 3) -> str:
    """Return a mean with its standard error in parentheses.

    Examples:
        >>> format_estimate(0.5, 0.0123), format_estimate(3e7, np.nan), format_estimate(np.nan, 0)
        ('0.500 (0.012)', '3.000e+07', '')
    """
    if np.isnan(mean):
        return ""
    number_format = f"z.{digits}{'f' if abs(mean) < 1e6 else 'e'}"
    suffix = "" if np.isnan(standard_error) else f" ({standard_error:{number_format}})"
    return f"{mean:{number_format}}{suffix}"


def format_markdown(
    summary: pd.DataFrame, keys: Sequence[str], scores: Sequence[str], digits: int
) -> str:
    """Return a pipe table of the columns `keys` and the estimates of `scores`."""
    header, *rows = _build_cells(summary, keys, scores, digits, _escape_markdown)
    alignments = [":--"] * len(keys) + ["--:"] * len(scores)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, alignments, *rows])


def format_latex(
    summary: pd.DataFrame, keys: Sequence[str], scores: Sequence[str], digits: int
) -> str:
    """Return the table of `format_markdown` as a `tabular` with the rules of booktabs."""
    header, *rows = (
        " & ".join(re.sub(r"^-(?=\d|inf)", "$-$", cell) for cell in row) + r" \\"
        for row in _build_cells(summary, keys, scores, digits, _escape_latex)
    )
    begin = rf"\begin{{tabular}}{{{'l' * len(keys)}{'r' * len(scores)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _build_cells(
    summary: pd.DataFrame,
    keys: Sequence[str],
    scores: Sequence[str],
    digits: int,
    escape: Callable[[str], str],
) -> list[list[str]]:
    """Return the header and the rows. Line breaks in a cell become spaces."""
    rows = [[*keys, *map(format_score_title, scores)]]
    for record in summary.to_dict("records"):
        estimates = [format_estimate(record[name], record[f"{name}_se"], digits) for name in scores]
        rows.append([*(format_value(record[key]) for key in keys), *estimates])
    return [[escape(" ".join(cell.split())) for cell in row] for row in rows]


def _escape_markdown(text: str) -> str:
    text = MARKDOWN_ENTITY_CHARACTERS.sub(lambda match: f"&#{ord(match[0])};", text)
    return MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return text.translate(LATEX_ESCAPES)
