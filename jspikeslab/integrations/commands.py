"""The subcommands of `cli.py`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Collection
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
import pandas as pd

import jspikeslab as jss

from ..core.validation import validate_choice
from ..data import summary_files
from ..data.arrays import format_list, make_default_names
from ..data.columns import parse_numeric_column
from ..data.schema import format_unknown_column
from ..data.tables import check_no_totals, read_table
from ..io.files import check_writable, write_atomically
from ..io.tables import escape_frame_formulas, get_table_format, write_table

if TYPE_CHECKING:  # each subcommand imports only the parts of the library that it calls
    from ..kernels.model_builder import PriorLike
    from ..study.result import StudyResult

DEMO_SETTINGS = {
    "n": 100,
    "p": 200,
    "s": 5,
    "correlation": "ar1",
    "rho": 0.5,
    "pattern": "alternating",
}
DEMO_ROW_COUNT = 8
PLOT_FORMATS = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps")
READER_OPTIONS = ("separator", "decimal", "encoding", "skip_rows", "missing", "sheet")
ROW_OPTIONS = ("weights", "offset", "trials", "censored", "clusters")
TABLE_LOCATION_HINT = (
    " If the table starts further down or on another sheet, pass --skip-rows or --sheet."
)


class _RunSettings(TypedDict):
    expected_size: float | None
    seed: int
    pip_tol: NotRequired[float]


def run_command(options: Namespace) -> None:
    """Run the subcommand `options.command`."""
    handlers = {
        "demo": run_demo,
        "fit": run_fit,
        "fit-summary": run_fit_summary,
        "predict": run_predict,
        "study": run_study,
    }
    handlers[options.command](options)


def run_demo(options: Namespace) -> None:
    """Fit simulated data, and print the most probable variables with their true coefficients."""
    data = jss.simulate.Design(**DEMO_SETTINGS).simulate(options.seed)
    heading = "Simulated {n} rows of {p} correlated variables, of which {s} have an effect."
    print(heading.format(**DEMO_SETTINGS), end="\n\n", flush=True)
    post = jss.fit(data.X, data.y, seed=options.seed, progress=False)
    table = post.summary()[["pip", "coef", "lower", "upper"]].assign(truth=data.beta)
    displayed_indices = np.union1d(data.support, np.argsort(-post.pip)[:DEMO_ROW_COUNT])
    table = (
        table.iloc[displayed_indices]
        .sort_values("pip", ascending=False, kind="stable")
        .reset_index()
    )
    print(table.to_string(index=False, float_format="{:.3f}".format))
    is_true_positive = np.isin(post.select(), data.support)
    print(
        f"\nWith an inclusion probability (pip) above one half: {is_true_positive.sum()} of the "
        f"{len(data.support)} true variables and {(~is_true_positive).sum()} of the others."
        f"\nThe noise has sigma {data.sigma:g}, estimated as {post.sigma:.2f}."
        "\n\nFor your own data: jspikeslab fit table.csv --response y"
    )


def run_fit(options: Namespace) -> None:
    """Fit a table, print the result, and write the requested files."""
    _check_outputs([options.table], out=options.out, save=options.save, plot=options.plot)
    if options.include_data and not options.save:
        raise ValueError("--include-data applies only to --save. Add --save FILE, or omit it.")
    prior = _get_prior(options)
    frame = _read_input_table(options, text=_get_label_columns(options))
    check_no_totals(frame)
    rows = _read_row_columns(frame, options)
    X, y, always = _split_columns(frame, options, rows)
    post = jss.fit(
        X,
        y,
        prior,
        family=options.family,
        always=always,
        groups=_read_group_labels(X, options.group),
        weights=rows.get("weights"),
        offset=rows.get("offset"),
        trials=rows.get("trials"),
        censored=rows.get("censored"),
        clusters=rows.get("clusters"),
        **_get_run_settings(options),
    )
    _report_fit(post, options, options.include_data)


def run_fit_summary(options: Namespace) -> None:
    """Fit a table of GWAS statistics and an LD matrix, print the result, and write the files."""
    inputs = [options.table, options.ld, *filter(None, [options.ld_ids])]
    _check_outputs(inputs, out=options.out, save=options.save, plot=options.plot)
    prior = _get_prior(options)
    statistics, identifiers = _read_statistics(options)
    R, ld_identifiers = summary_files.read_ld_matrix(options.ld, options.ld_ids)
    statistics, names = summary_files.match_variables(
        statistics, identifiers, ld_identifiers, len(R)
    )
    variables = pd.DataFrame(columns=names or make_default_names(len(R)))
    post = jss.fit_summary(
        **{name: values.to_numpy() for name, values in statistics.items()},
        R=R,
        prior=prior,
        reference_size=options.reference_size,
        names=names,
        always=_resolve_column_list(variables, options.always, "--always") or None,
        **_get_run_settings(options),
    )
    assert isinstance(post, jss.Posterior)
    _report_fit(post, options)


def run_predict(options: Namespace) -> None:
    """Predict each row of a table from a saved fit."""
    _check_outputs([options.model, options.table], out=options.out)
    if options.weights and options.interval is None:
        raise ValueError("--weights changes only the intervals. Add --interval, or omit it.")
    post = jss.load(options.model)
    text_factors = [
        name for name, levels in post.schema.levels.items() if not _is_all_numeric(levels)
    ]
    keep_names = {
        *options.keep,
        *(name.strip() for value in options.keep for name in value.split(",")),
    }
    non_covariates = [
        name for name in keep_names if name not in (post.schema.columns or post.names)
    ]
    frame = _read_input_table(
        options, text=[*text_factors, *non_covariates, *_get_label_columns(options)]
    )
    rows = _read_row_columns(frame, options)
    copied_columns = _resolve_column_list(frame, options.keep, "--keep")
    X = (
        frame
        if post.schema.columns
        else frame.drop(
            columns=[*non_covariates, *(column.name for column in rows.values())], errors="ignore"
        )
    )

    weights = rows.pop("weights", None)
    mean = post.predict(X, **rows)
    if post.labels is None:
        outputs = {"prediction": mean}
    else:
        negative, positive = map(np.asarray, post.labels)
        outputs = {"prediction": np.where(mean > 0.5, positive, negative), "probability": mean}
    if options.interval is not None:
        outputs["lower"], outputs["upper"] = post.predict_interval(
            X, options.interval, weights=weights, **rows
        ).T
    conflicts = [name for name in copied_columns if name in outputs]
    if conflicts:
        raise ValueError(
            f"--keep names {conflicts[0]!r}, which is a column of the output. Rename it."
        )
    table = frame[copied_columns].assign(**outputs)
    if options.out:
        write_table(table, options.out)
    else:
        escape_frame_formulas(table).to_csv(sys.stdout, index=False, lineterminator="\n")


def run_study(options: Namespace) -> None:
    """Run or resume a simulation study."""
    study_plan = jss.Study.from_toml(options.file)
    if options.plot and options.plot.parent.resolve() == options.out.resolve():
        options.out.mkdir(parents=True, exist_ok=True)
    _check_outputs([options.file], plot=options.plot)
    if options.plot:
        _check_plot_library("seaborn")
    result = study_plan.run(options.out, scheduler=options.scheduler, chunk_size=options.chunk_size)
    if options.plot:
        _save_plot(result, options.plot)
    print(result)


def _read_input_table(options: Namespace, text: Collection[str] = ()) -> pd.DataFrame:
    reader_options = {name: getattr(options, name) for name in READER_OPTIONS}
    return read_table(options.table, text=text, **reader_options)


def _get_label_columns(options: Namespace) -> list[str]:
    """Return the column of `--clusters`, which is read as text so that 007 and 7 differ."""
    return [options.clusters.strip()] if options.clusters else []


def _read_row_columns(frame: pd.DataFrame, options: Namespace) -> dict[str, pd.Series]:
    """Return the columns of the `ROW_OPTIONS` that were given, by option."""
    return {
        option: frame[_resolve_column(frame, name, f"--{option}")]
        for option in ROW_OPTIONS
        if (name := getattr(options, option, None))
    }


def _read_statistics(options: Namespace) -> tuple[pd.DataFrame, pd.Series | None]:
    """Return the per-variable arguments of `fit_summary` as columns, and the identifiers."""
    if options.z and (options.beta or options.se):
        raise ValueError("--z and --beta with --se are mutually exclusive. Omit one.")
    frame = _read_input_table(options)
    sample_size = pd.to_numeric(options.n or "", errors="coerce")
    roles = ["id"] if sample_size > 0 else ["id", "n"]
    find_columns = partial(summary_files.find_columns, frame, requested=vars(options))
    columns = find_columns(roles if options.beta or options.se else [*roles, "z"])
    if "z" not in columns:
        columns |= find_columns(["beta", "se"])
        if not {"beta", "se"} <= columns.keys():
            raise ValueError(
                "The table must have z-scores, or coefficients and standard errors, but its "
                f"columns are {format_list(frame.columns)}. Name them with --z, or --beta and "
                f"--se. If spaces separate the cells, pass --separator space.{TABLE_LOCATION_HINT}"
            )
    identifiers = None
    if id_column := columns.pop("id", None):
        if frame[id_column].dtype.kind in "iuf":
            frame = _read_input_table(options, text=[id_column])
        identifiers = frame[id_column].map(str, na_action="ignore")
    statistics = pd.DataFrame(
        {
            role: parse_numeric_column(frame[name], f"Column {name!r}")
            for role, name in columns.items()
        },
        frame.index,
    )
    if sample_size > 0:
        statistics["n"] = sample_size
    if "n" not in statistics:
        raise ValueError("The table has no column of sample sizes. Pass --n N, or --n NAME.")
    return statistics.rename(columns={"beta": "beta_hat"}), identifiers


def _get_run_settings(options: Namespace) -> _RunSettings:
    settings = _RunSettings(expected_size=options.expected_size, seed=options.seed)
    if options.pip_tol is not None:
        settings["pip_tol"] = options.pip_tol
    return settings


def _report_fit(post: jss.Posterior, options: Namespace, include_data: bool = False) -> None:
    try:
        if options.save:
            post.save(options.save, include_data=include_data)
        if options.out:
            write_table(post.summary().reset_index(), options.out)
        if options.plot:
            _save_plot(post, options.plot)
    finally:  # print even if a write fails, and last, so that a closed pipe cannot prevent a write
        print(post)


def _is_all_numeric(levels: Collection[str]) -> bool:
    return bool(pd.to_numeric(pd.Series(levels), errors="coerce").notna().all())


def _get_prior(options: Namespace) -> PriorLike:
    if options.prior == "default":
        return None
    if options.expected_size is not None:
        raise ValueError(
            f"--expected-size applies only to the default prior, got --prior {options.prior}."
        )
    return jss.presets.PRESETS[options.prior]


def _split_columns(
    frame: pd.DataFrame, options: Namespace, rows: dict[str, pd.Series]
) -> tuple[pd.DataFrame, pd.Series, list[str] | None]:
    """Return the arguments `X`, `y` and `always` of a fit. X excludes the columns in `rows`."""
    response_name = _resolve_column(frame, options.response, "--response")
    columns_by_flag = {
        "--response": [response_name],
        **{f"--{option}": [str(column.name)] for option, column in rows.items()},
        "--exclude": _resolve_column_list(frame, options.exclude, "--exclude"),
    }
    excluded_columns = [name for names in columns_by_flag.values() for name in names]
    columns_by_flag["--always"] = _resolve_column_list(frame, options.always, "--always")
    flag_by_column: dict[str, str] = {}
    for flag, names in columns_by_flag.items():
        for name in names:
            if flag_by_column.setdefault(name, flag) != flag:
                raise ValueError(
                    f"Column {name!r} is given to both {flag_by_column[name]} and {flag}."
                )
    for name in _resolve_column_list(frame, options.categorical, "--categorical"):
        if name in excluded_columns:
            raise ValueError(
                f"Column {name!r} is given to both {flag_by_column[name]} and --categorical."
            )
        frame[name] = frame[name].astype("category")
    always = columns_by_flag["--always"] or None
    return frame.drop(columns=excluded_columns), frame[response_name], always


def _read_group_labels(X: pd.DataFrame, values: list[str]) -> dict[str, str] | None:
    """Return the `groups` of the `--group` options. A group's label joins its columns with +."""
    labels: dict[str, str] = {}
    for value in values:
        names = _resolve_column_list(X, [value], "--group")
        for name in labels.keys() & names:
            raise ValueError(f"Column {name!r} is given to --group twice. Groups must not overlap.")
        labels |= dict.fromkeys(names, "+".join(names))
    return {name: labels.get(name, name) for name in X.columns} if labels else None


def _resolve_column_list(frame: pd.DataFrame, values: list[str], flag: str) -> list[str]:
    """Return the columns in comma-separated `values`. An exact column name is not split."""
    name_lists = [[value] if value in frame.columns else value.split(",") for value in values]
    columns = (
        _resolve_column(frame, name, flag) for names in name_lists for name in names if name.strip()
    )
    return list(dict.fromkeys(columns))


def _resolve_column(frame: pd.DataFrame, name: str, flag: str) -> str:
    if name.strip() not in frame.columns:
        hint = TABLE_LOCATION_HINT if frame.shape[1] == 1 else ""
        raise ValueError(
            f"{flag}: {format_unknown_column(name.strip(), list(frame.columns))}{hint}"
        )
    return name.strip()


def _check_outputs(inputs: list[Path], **outputs: Path | None) -> None:
    """Raise if an output is not writable, or would overwrite an input or another output."""
    reserved_paths = {"an input": inputs}
    for flag, path in outputs.items():
        if path is None:
            continue
        for description, other_paths in reserved_paths.items():
            if any(_is_same_file(path, other) for other in other_paths):
                raise ValueError(
                    f"--{flag} {path} would overwrite {description}. Choose another name."
                )
        reserved_paths[f"the file of --{flag}"] = [path]
        check_writable(path)
        if flag == "out":
            get_table_format(path)
        if flag == "plot":
            validate_choice("The suffix of --plot", path.suffix.lower(), PLOT_FORMATS)
            _check_plot_library("matplotlib")


def _check_plot_library(library: str) -> None:
    if find_spec(library) is None:
        raise ImportError(f"--plot requires {library}: pip install 'jspikeslab[plot]'.")


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _save_plot(result: jss.Posterior | StudyResult, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        result.plot().savefig(temporary_path)
