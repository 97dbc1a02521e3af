"""Turn run directories and score files into the papers' tables and figures."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmark.report.comparisons import compare
from benchmark.report.exports import write_exports
from benchmark.report.methods import pool
from benchmark.report.output import replacing_report
from benchmark.report.page import write_page
from benchmark.report.runs import InputError, load_runs


@dataclass
class Args:
    inputs: tyro.conf.Positional[list[Path]]
    """directories to search for runs, and score files of the form {"Alien": [score of each run, ...], ...}"""
    out: Path = Path("reports")
    """directory for report.md, its figures and the CSV files; an earlier report there is replaced"""


def report(inputs: Sequence[Path], out: Path) -> list[str]:
    """Write the report on `inputs` into `out`, and return its notes on what is missing or left out."""
    if not inputs:
        raise InputError("Name at least one directory of runs or one score file.")
    runs, file_notes = load_runs(inputs)
    methods, method_notes = pool(runs)
    comparisons, comparison_notes = compare(methods)
    notes = file_notes + method_notes + comparison_notes
    with replacing_report(out, inputs) as directory:
        write_exports(directory, comparisons)
        write_page(directory, methods, comparisons, notes)
    return notes


def main(argv: Sequence[str] | None = None) -> int:
    args = tyro.cli(Args, args=argv, prog="python -m benchmark.report", description=__doc__)
    out = args.out.expanduser()
    try:
        notes = report([path.expanduser() for path in args.inputs], out)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote {out / 'report.md'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
