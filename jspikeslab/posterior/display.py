"""Format a result as plain text, and as HTML for notebooks."""

from html import escape
from typing import NamedTuple

import numpy as np

from ..data.arrays import format_list
from ..missing.imputation import MissingCounts
from .correlations import DEFAULT_MIN_PURITY
from .credible import CredibleSet, find_credible_sets
from .intervals import compute_coefficient_intervals
from .record import LDReport, PosteriorRecord, get_missing_counts

MIN_ROWS = 5
MAX_ROWS = 15
MIN_DISPLAYED_PIP = 0.1  # determines the row count, between MIN_ROWS and MAX_ROWS
MAX_GROUP_ROWS = 4
MAX_SETS = 10
MAX_SET_NAMES = 6
MAX_MISSING_NAMES = 4
MAX_NAME_LENGTH = 40
CREDIBLE_LEVEL = 0.95


class _Table(NamedTuple):
    rows: list[list[str]]  # the first row is the header
    text_column: int  # left-aligned; the other columns are numeric and right-aligned


def format_name(name: str) -> str:
    r"""Return `name` with control characters escaped, shortened to `MAX_NAME_LENGTH` characters.

    Examples:
        >>> print(format_name("dose\n(mg)"))
        dose\n(mg)
    """
    escaped = name if name.isprintable() else repr(name)[1:-1]
    if len(escaped) <= MAX_NAME_LENGTH:
        return escaped
    half_length = (MAX_NAME_LENGTH - 3) // 2
    return f"{escaped[:half_length]}...{escaped[-half_length:]}"


def select_top_variables(pip: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return the indices of the `count` largest PIPs, in decreasing order of PIP.

    By default `count` is the number of rows in the printed table.
    """
    if count is None:
        count = int(np.clip(np.count_nonzero(pip >= MIN_DISPLAYED_PIP), MIN_ROWS, MAX_ROWS))
    return np.argsort(-pip, kind="stable")[:count]


def format_text(post: PosteriorRecord) -> str:
    """Return the heading, the table of top variables and the credible sets as plain text."""
    return "\n".join(
        section if isinstance(section, str) else _format_text_table(section)
        for section in _build_sections(post)
    )


def format_html(post: PosteriorRecord) -> str:
    """Return the content of `format_text` as HTML, with names escaped and MathJax disabled."""
    body = "".join(
        f"<div>{escape(section) or '<br>'}</div>"
        if isinstance(section, str)
        else _format_html_table(section)
        for section in _build_sections(post)
    )
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _build_sections(post: PosteriorRecord) -> list[str | _Table]:
    credible_sets = find_credible_sets(post, CREDIBLE_LEVEL, DEFAULT_MIN_PURITY)
    return [
        *_format_heading(post),
        "",
        *_build_variable_section(post, credible_sets),
        "",
        *_build_set_section(credible_sets),
    ]


def _format_heading(post: PosteriorRecord) -> list[str]:
    chain_count, draw_count = post.samples.shape
    model = ", ".join([post.family, *post.row_input_names])
    lines = [f"Spike-and-slab posterior ({model}): {post.n} rows, {post.samples.p} variables"]
    groups = post.samples.groups
    if groups is not None and len(groups.labels) < post.samples.p:
        lines[0] += f" in {len(groups.labels)} groups"
    if post.rows_dropped:
        lines.append(f"Rows left out for a missing response or zero weight: {post.rows_dropped}")
    missing_counts = get_missing_counts(post)
    if len(missing_counts.columns):
        lines.append(_format_missing_counts(missing_counts, post.schema.names))
    if "clusters" in post.row_input_names:
        cluster_sd = post.samples.get_scalar_site("cluster_sd").mean()
        lines.append(f"Random intercepts for the clusters, with sd {cluster_sd:.4g}")
    if len(post.unidentified):
        names = format_list(format_name(post.schema.names[j]) for j in post.unidentified)
        lines.append(f"Not identified, as linear combinations of the always columns: {names}")
    if post.ld is not None:
        lines += _format_ld_report(post.ld)
    if post.labels is not None:
        negative_label, positive_label = (format_name(str(label)) for label in post.labels)
        lines.append(f"Coefficients are log odds of {positive_label} against {negative_label}")
    sigma = f", sigma {post.sigma:.4g}" if post.likelihood.has_noise_variance else ""
    for name in post.likelihood.parameter_names:  # the dispersion of Poisson counts has no mean
        sigma += f", median {name} {np.median(post.samples.get_scalar_site(name)):.3g}"
    mean_size = post.pip[post.samples.is_lead].sum()
    lines.append(f"Mean model size {mean_size:.2f}, intercept {post.intercept:.4g}{sigma}")
    lines.append(
        f"{'Converged' if post.converged else 'NOT CONVERGED'}: largest PIP standard error "
        f"{post.pip_mcse.max():.2g} ({post.kernel}, {chain_count} x {draw_count} draws)"
    )
    return lines


def _format_ld_report(report: LDReport) -> list[str]:
    lines = [
        f"Error in R: {report.error:.0%} of the noise variance, ridge {report.ridge:.2g}, "
        f"background {report.background:.2g}"
    ]
    for title, names in (
        ("Negated as flipped alleles", report.flipped),
        ("Left out for a missing value", report.missing),
    ):
        if names:
            lines.append(
                f"{title}: {_join_truncated(list(map(format_name, names)), MAX_SET_NAMES)}"
            )
    return lines


def _format_missing_counts(missing_counts: MissingCounts, names: list[str]) -> str:
    columns, counts, row_count = missing_counts
    entries = [
        f"{format_name(names[columns[index]])} ({counts[index]})"
        for index in np.argsort(-counts, kind="stable")
    ]
    listing = _join_truncated(entries, MAX_MISSING_NAMES)
    return f"Missing values modelled in {row_count} rows: {listing}"


def _join_truncated(items: list[str], max_count: int) -> str:
    """Join the first `max_count` items with commas, and append the number of omitted items."""
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def select_displayed_columns(post: PosteriorRecord, count: int | None = None) -> np.ndarray:
    """Return the top variables, with at most `MAX_GROUP_ROWS` columns of each group."""
    leads = np.flatnonzero(post.samples.is_lead)
    top_leads = leads[select_top_variables(post.pip[leads], count)]
    return np.concatenate(
        [post.samples.expand_groups(x)[:MAX_GROUP_ROWS] for x in top_leads[:, None]]
    )


def _build_variable_section(
    post: PosteriorRecord, credible_sets: list[CredibleSet]
) -> list[str | _Table]:
    columns = select_displayed_columns(post)
    set_labels = {
        j: str(set_number)
        for set_number, credible_set in enumerate(credible_sets, 1)
        for j in credible_set.variables
    }
    set_labels.update(dict.fromkeys(post.always, "always"))
    bounds = compute_coefficient_intervals(post.samples, columns, CREDIBLE_LEVEL, post.unidentified)
    rows = [["variable", "pip", "coef", f"{CREDIBLE_LEVEL:.0%} interval", "set"]]
    for j, (lower, upper) in zip(columns, bounds, strict=True):
        estimates = [f"{post.pip[j]:.3f}", f"{post.coef[j]:.4g}", f"[{lower:.3g}, {upper:.3g}]"]
        rows.append([format_name(post.schema.names[j]), *estimates, set_labels.get(j, "")])
    section: list[str | _Table] = [_Table(rows, text_column=0)]
    shown_columns = post.samples.expand_groups(columns)
    if len(shown_columns) > len(columns):
        section.append(f"and {len(shown_columns) - len(columns)} more columns of these groups")
    omitted_pip = np.delete(post.pip, shown_columns)
    if len(omitted_pip):
        section.append(f"and {len(omitted_pip)} more, with pip up to {omitted_pip.max():.3f}")
    return section


def _build_set_section(credible_sets: list[CredibleSet]) -> list[str | _Table]:
    title = f"{CREDIBLE_LEVEL:.0%} credible set"
    if not credible_sets:
        return [f"No {title}: no group of correlated variables is that probable."]
    rows = [["set", "coverage", "purity", "variables"]]
    for set_number, credible_set in enumerate(credible_sets[:MAX_SETS], 1):
        names = _join_truncated([format_name(name) for name in credible_set.members], MAX_SET_NAMES)
        statistics = [f"{credible_set.coverage:.3f}", f"{credible_set.purity:.3f}"]
        rows.append([str(set_number), *statistics, names])
    section: list[str | _Table] = [f"{title}s", _Table(rows, text_column=3)]
    if len(credible_sets) > MAX_SETS:
        section.append(f"and {len(credible_sets) - MAX_SETS} more sets")
    return section


def _format_text_table(table: _Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i == table.text_column else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in table.rows
    )


def _format_html_table(table: _Table) -> str:
    def format_row(row: list[str], tag: str) -> str:
        alignments = ["left" if i == table.text_column else "right" for i in range(len(row))]
        cells = (
            f'<{tag} style="text-align:{alignment}">{escape(cell)}</{tag}>'
            for cell, alignment in zip(row, alignments, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(format_row(row, "td") for row in table.rows[1:])
    return f"<table><thead>{format_row(table.rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
