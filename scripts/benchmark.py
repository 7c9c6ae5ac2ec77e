"""Measure every performance target. The main part compares cost with the baseline libraries:

    cost = (sum over variables of the variance of the PIP across seeds) * (CPU seconds per run)

Each sampler runs in a separate process on one core (Linux). Its public call is timed including
set-up and warm-up, and compilation is reported separately. Results are cached in --out, so a
benchmark can be run incrementally. Install the baselines outside the project's environment:

    pip install pyblip torch polyagamma tqdm pandas && pip install --no-deps millipede-regression
    conda install -c conda-forge r-bglr
"""

import argparse
import sys
from pathlib import Path

from bench import bias, interfaces, report
from bench.library_sampler import PRIORS
from bench.processes import SamplerError
from bench.report import BASELINE_NAMES, LIBRARY_NAME, Trial
from bench.runs import BenchmarkRunner, Runs
from bench.targets import TARGET_PARTS
from bench.workloads import WORKLOADS

DEFAULT_SEED_COUNT = 6
PARTS = ("cost", *TARGET_PARTS, "interfaces")
GAUSSIAN_ONLY = ("pyblip", "BGLR")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Parse and validate the command-line options."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_argument, samplers = parser.add_argument, [*PRIORS, *BASELINE_NAMES]
    add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure (default: all)"
    )
    add_argument("--out", type=Path, required=True, help="directory for the runs, tables and plot")
    add_argument("--data", type=Path, help="directory of the real data sets")
    add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["W1", "W2", "W3"])
    add_argument("--samplers", nargs="+", choices=samplers, default=[LIBRARY_NAME, *BASELINE_NAMES])
    add_argument(
        "--redo", nargs="+", choices=samplers, default=[], help="samplers whose cache to ignore"
    )
    add_argument("--data-seeds", nargs="+", type=int, default=[0, 1, 2], help="one per data set")
    add_argument(
        "--seeds",
        type=int,
        default=DEFAULT_SEED_COUNT,
        help="runs of each sampler on each data set",
    )
    add_argument(
        "--seconds", nargs="+", type=float, help="run lengths: all are plotted, the first compared"
    )
    add_argument(
        "--check", nargs="*", choices=bias.REFERENCES, help="whose bias to check (default: all)"
    )
    add_argument(
        "--reference-seeds", type=int, default=12, help="runs of a baseline used as bias reference"
    )
    add_argument(
        "--reference-length",
        type=float,
        default=3.0,
        help="their duration, relative to a timed run",
    )
    add_argument(
        "--peer-python", default=sys.executable, help="the interpreter with pyblip and millipede"
    )
    add_argument("--rscript", default="Rscript", help="the Rscript with BGLR")
    add_argument(
        "--accelerator",
        action="store_true",
        help="use all cores and accelerators, and wall-clock time",
    )
    options = parser.parse_args(argv)
    if min(options.seeds, options.reference_seeds) < 2:
        parser.error(
            f"--seeds and --reference-seeds must be at least 2, got {options.seeds} and "
            f"{options.reference_seeds}"
        )
    if options.data is None and any(WORKLOADS[name].file for name in options.workloads):
        parser.error(
            f"--data is required for the real data sets in --workloads {options.workloads}"
        )
    return options


def run_trial(runner: BenchmarkRunner, name: str, seed: int, options: argparse.Namespace) -> Trial:
    """Measure the cost and the bias of each selected sampler on one data set."""
    workload, trial = WORKLOADS[name], Trial(name, seed)
    problem = workload.load(seed, options.data)
    durations = options.seconds or [workload.seconds]
    checked_samplers = bias.REFERENCES if options.check is None else options.check

    def measure_sampler(sampler: str, seconds: float, seed_count: int = options.seeds) -> Runs:
        return runner.measure(f"{name}-{seed}", problem, sampler, seed_count, seconds)

    def measure_reference(sampler: str) -> Runs:
        if sampler in BASELINE_NAMES:
            return measure_sampler(
                sampler, options.reference_length * durations[0], options.reference_seeds
            )
        return measure_sampler(sampler, durations[0])

    for sampler in options.samplers:
        if problem.family != "gaussian" and sampler in GAUSSIAN_ONLY:
            continue
        runs = trial.runs[sampler] = [measure_sampler(sampler, seconds) for seconds in durations]
        if sampler in checked_samplers:
            trial.z_scores[sampler] = bias.compute_max_z_between(
                runs[0], measure_reference(bias.REFERENCES[sampler])
            )
    if LIBRARY_NAME in trial.z_scores and problem.family == "gaussian":
        trial.enumeration_z_score = bias.compute_max_z_on_subset(
            problem, trial.runs[LIBRARY_NAME][0].pips.mean(axis=0)
        )
    return trial


def measure_part(part: str, runner: BenchmarkRunner, options: argparse.Namespace) -> str:
    """Return the Markdown of one part of the report."""
    if part in TARGET_PARTS:
        rows = TARGET_PARTS[part](runner, options.data_seeds)
        return report.format_markdown_table(["quantity", "target", "measured"], list(rows))
    if part == "interfaces":
        header, *rows = interfaces.measure_interfaces(None if options.accelerator else 2)
        return report.format_markdown_table(header, rows)
    trials = [
        run_trial(runner, name, seed, options)
        for name in options.workloads
        for seed in (options.data_seeds if WORKLOADS[name].is_random else [0])
    ]
    report.plot_errors(trials, options.out / "errors.png")
    return f"{report.format_detail_table(trials)}\n\n{report.format_summary_table(trials)}"


def main(argv: list[str] | None = None) -> None:
    """Run the measurements that are not cached, then write and print the report."""
    options = parse_arguments(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    cores = None if options.accelerator else 1
    runner = BenchmarkRunner(
        options.out,
        options.peer_python,
        options.rscript,
        cores,
        frozenset(options.redo),
        options.data,
    )
    for part in options.parts:
        try:
            text = measure_part(part, runner, options)
        except SamplerError as error:
            sys.exit(f"{error} For a baseline, check --peer-python and --rscript, or omit it.")
        (options.out / f"{part}.md").write_text(f"{text}\n")
        print(f"{text}\n", flush=True)


if __name__ == "__main__":
    main()
