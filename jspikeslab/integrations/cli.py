"""The `jspikeslab` command: argument parsing, and error reporting without tracebacks.

The subcommands are in `commands.py`, which is imported after parsing so that `--help` is fast.
"""

import argparse
import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from ..families.registry import FAMILY_NAMES

PRIOR_NAMES = (
    "default",
    "polygenic",
    "castillo",
    "narisetty_he",
    "george_mcculloch",
    "spike_slab_lasso",
    "jiang_sun",
)
EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 130, 141
GC_THRESHOLD = 200_000  # allocations between two garbage collections
EXPECTED_ERRORS = (ValueError, TypeError, OSError, ImportError, NotImplementedError)
TABLE_FORMATS = "CSV or TSV (plain or compressed), Parquet or xlsx, according to its suffix"
ROW_INPUT_HELP = {
    "offset": "a column that is added to the linear predictor, such as the log exposure",
    "trials": "a column with the number of trials of a binomial response",
    "censored": "a column that is 1 where the response is only a lower bound, and otherwise 0",
    "clusters": "a column of labels; the rows with one label share a random intercept",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return its exit status.

    If `argv` is None, read `sys.argv` and configure the process: enable the compilation cache
    and tune the garbage collector.
    """
    options = build_parser().parse_args(argv)
    if argv is None:
        _enable_compilation_cache()
        # Importing and tracing create many long-lived objects, which the collector need not scan.
        gc.set_threshold(GC_THRESHOLD)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            from . import commands

            commands.run_command(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("\njspikeslab: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as with `| head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except Exception as error:
        if options.traceback:
            raise
        print(f"jspikeslab: error: {_format_error(error)}", file=sys.stderr)
        return EXIT_FAILURE
    return 0


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all subcommands and options.

    Examples:
        >>> build_parser().parse_args(["fit", "table.csv", "--response", "y"]).family
        'gaussian'
    """
    parser = argparse.ArgumentParser(
        prog="jspikeslab",
        description="Bayesian variable selection by spike-and-slab regression.",
        epilog="Start with `jspikeslab demo`. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('jspikeslab')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_options, description, example in (
        (
            "demo",
            _add_demo_options,
            "Fit simulated data, and compare with the true coefficients.",
            "",
        ),
        (
            "fit",
            _add_fit_options,
            "Find which columns of a table explain a response.",
            "genes.csv --response y --always age,sex --exclude id --out summary.csv",
        ),
        (
            "fit-summary",
            _add_fit_summary_options,
            "Fine-map a locus from GWAS summary statistics and an LD matrix.",
            "gwas.tsv locus.ld --ld-ids locus.bim --n 50000 --out summary.csv",
        ),
        (
            "predict",
            _add_predict_options,
            "Predict the response of new rows from a saved fit.",
            "fit.npz new.csv --interval 0.9 --keep id --out predictions.csv",
        ),
        (
            "study",
            _add_study_options,
            "Run a simulation study, or resume one.",
            "study.toml --out results",
        ),
    ):
        command = commands.add_parser(
            name,
            help=description,
            description=description,
            epilog=f"example: jspikeslab {name} {example}",
        )
        add_options(command)
        command.add_argument(
            "--traceback", action="store_true", help="show the traceback of an error"
        )
    return parser


def _add_demo_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="for the data and the fit (default: 0)")


def _add_fit_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help=TABLE_FORMATS)
    columns = parser.add_argument_group(
        "columns", "All other columns are candidates for selection."
    )
    columns.add_argument("--response", required=True, metavar="NAME", help="the response column")
    _add_column_list_option(columns, "--always", "columns that are in every model")
    _add_column_list_option(columns, "--exclude", "columns to ignore, such as identifiers")
    _add_column_list_option(
        columns, "--categorical", "columns to treat as factors, even if numeric"
    )
    _add_column_list_option(
        columns, "--group", "columns that are selected together; repeat it for each group"
    )
    columns.add_argument("--weights", metavar="NAME", help="a column of precision weights")
    _add_row_input_options(columns, ROW_INPUT_HELP)

    _add_model_options(parser).add_argument(
        "--family",
        choices=FAMILY_NAMES,
        default="gaussian",
        help="binomial for two classes or successes, negative_binomial for counts, student_t for "
        "outliers (default: gaussian)",
    )
    _add_output_options(parser).add_argument(
        "--include-data", action="store_true", help="with --save, store the table's rows too"
    )
    _add_reader_options(parser)


def _add_row_input_options(parser: argparse._ActionsContainer, names: Iterable[str]) -> None:
    for name in names:
        parser.add_argument(f"--{name}", metavar="NAME", help=ROW_INPUT_HELP[name])


def _add_fit_summary_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help=f"one row per variable: {TABLE_FORMATS}")
    parser.add_argument(
        "ld", type=Path, help="a square matrix of signed correlations: text or .npy"
    )
    columns = parser.add_argument_group(
        "columns", "Common names, such as SNP, Z, BETA, SE and N, need no option."
    )
    for flag, help_text in (
        ("--id", "the identifiers"),
        ("--z", "the z-scores"),
        ("--beta", "the coefficients, used with --se if there are no z-scores"),
        ("--se", "the standard errors"),
    ):
        columns.add_argument(flag, metavar="NAME", help=help_text)
    columns.add_argument("--n", metavar="N|NAME", help="the sample size, or a column of them")
    add_argument = parser.add_argument_group("LD matrix").add_argument
    add_argument(
        "--ld-ids", type=Path, metavar="FILE", help="its identifiers: one per line, or a .bim file"
    )
    add_argument(
        "--reference-size",
        type=int,
        metavar="N",
        help="the number of individuals behind it (default: its error is estimated)",
    )
    _add_column_list_option(
        _add_model_options(parser), "--always", "variables that are in every model"
    )
    _add_output_options(parser)
    _add_reader_options(parser)


def _add_model_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    add_argument = group.add_argument
    add_argument(
        "--prior", choices=PRIOR_NAMES, default="default", help="the default needs no tuning"
    )
    add_argument(
        "--expected-size", type=float, metavar="K", help="the default prior's mean model size"
    )
    add_argument(
        "--seed", type=int, default=0, help="the same seed gives the same result (default: 0)"
    )
    add_argument(
        "--pip-tol",
        type=float,
        metavar="ERROR",
        help="the maximum Monte Carlo standard error of an inclusion probability (default: 0.01)",
    )
    return group


def _add_output_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("output")
    add_argument = group.add_argument
    add_argument(
        "--out", type=Path, metavar="FILE", help="write a table with a row for each variable"
    )
    add_argument(
        "--save", type=Path, metavar="FILE", help="save the fit, for predict or jspikeslab.load"
    )
    add_argument(
        "--plot", type=Path, metavar="FILE", help="plot the posterior to a .png, .pdf or .svg"
    )
    return group


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("model", type=Path, help="a file written by fit --save")
    add_argument(
        "table", type=Path, help=f"the new rows, with the fit's column names: {TABLE_FORMATS}"
    )
    add_argument("--out", type=Path, metavar="FILE", help="write a table here (default: print CSV)")
    add_argument(
        "--interval", type=float, metavar="LEVEL", help="add intervals of a level such as 0.9"
    )
    add_argument(
        "--weights", metavar="NAME", help="the new rows' precision weights, for --interval"
    )
    _add_row_input_options(parser, ("offset", "trials", "clusters"))
    _add_column_list_option(parser, "--keep", "columns to copy to the output, such as identifiers")
    _add_reader_options(parser)


def _add_study_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "file", type=Path, help="the study in TOML; each list in it is an axis of the grid"
    )
    add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="for results and checkpoints"
    )
    add_argument(
        "--scheduler", metavar="ADDRESS", help="a Dask scheduler to run on (default: this machine)"
    )
    add_argument(
        "--chunk-size",
        type=int,
        metavar="N",
        help="replicates fitted and stored together (default: from the hardware)",
    )
    add_argument(
        "--plot", type=Path, metavar="FILE", help="plot the results to a .png, .pdf or .svg"
    )


def _add_reader_options(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("reading the table").add_argument
    add_argument(
        "--separator",
        type=_parse_separator,
        metavar="CHAR",
        help="the field separator, such as ';', tab or space",
    )
    add_argument("--decimal", metavar="CHAR", help="',' for decimal commas")
    add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add_argument("--skip-rows", type=int, metavar="N", help="lines above the column names")
    add_argument("--sheet", metavar="NAME", help="the sheet of a workbook (default: the first)")
    add_argument(
        "--missing",
        action="append",
        metavar="TEXT",
        help="text that marks a missing value, instead of NA, NaN, NULL, etc.; repeatable",
    )


def _add_column_list_option(parser: argparse._ActionsContainer, flag: str, help_text: str) -> None:
    parser.add_argument(flag, action="append", default=[], metavar="A,B", help=help_text)


def _parse_separator(text: str) -> str:
    return {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)


def _enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache. This must precede the import of JAX."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            directory = Path(cache_home) / "jspikeslab"
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # contains executables
        except (OSError, RuntimeError):  # no writable home directory: every run compiles
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"jspikeslab: warning: {message}", file=sys.stderr)


def _format_error(error: Exception) -> str:
    if isinstance(error, EXPECTED_ERRORS):
        return str(error)
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}"
    return f"{type(error).__name__}: {error}. Run again with --traceback for details."
