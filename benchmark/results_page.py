"""Rebuild the tables and figures of docs/results.md from the runs kept in benchmark/results/."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmark.report import figures, tables
from benchmark.report.comparisons import compare
from benchmark.report.methods import Method, pool
from benchmark.report.runs import EVALUATION, InputError, load_runs

ROOT = Path(__file__).parents[1]
KEPT, PAGE = ROOT / "benchmark/results", ROOT / "docs/results.md"
# The page marks each experiment's place with its name, which is also that of its folder in KEPT.
BLOCK = re.compile(r"<!-- (\S+) -->\n.*?<!-- end -->", re.DOTALL)


@dataclass
class Args:
    """Rebuild the tables and figures of docs/results.md from the runs kept in benchmark/results/."""

    add: tuple[Path, ...] = ()
    """sweep directories, each named after an experiment on the page, whose finished runs are to be kept first"""


def keep(sweep: Path) -> None:
    experiments = BLOCK.findall(PAGE.read_text(encoding="utf-8"))
    results = sorted(sweep.glob("*/result.json"))
    if sweep.name not in experiments or not results:
        raise InputError(f"{sweep} must hold finished runs, and be named one of: {', '.join(experiments)}")
    for path in results:
        result = json.loads(path.read_bytes())
        result["args"]["run_dir"] = f"runs/{sweep.name}/{path.parent.name}"  # not this machine's path
        kept = KEPT / sweep.name / path.parent.name / "result.json"
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(result) + "\n")


def methods_of(experiment: str) -> list[Method]:
    return pool(load_runs([KEPT / experiment])[0])[0] if (KEPT / experiment).exists() else []


def figure_paths(experiment: str) -> dict[str, str]:
    return {tag: f"figures/{experiment}_{name}.png" for tag, (name, _) in figures.CURVES.items() if tag != EVALUATION}


def block(match: re.Match) -> str:
    experiment, methods = match[1], methods_of(match[1])
    parts = ["Not run yet."]
    if methods:
        comparison = compare(methods)[0][0]
        parts = [tables.scores_table(comparison)]
        if len(comparison.tasks) > 2:
            parts.append(tables.aggregates_table(comparison))
        parts.append(" ".join(f"![{figures.CURVES[tag][1]}]({path})" for tag, path in figure_paths(experiment).items()))
    return f"<!-- {experiment} -->\n" + "\n\n".join(part.strip() for part in parts) + "\n<!-- end -->"


def rebuilt_page() -> str:
    return BLOCK.sub(block, PAGE.read_text(encoding="utf-8"))


def main() -> None:
    try:
        for sweep in tyro.cli(Args).add:
            keep(sweep)
        page = rebuilt_page()
    except (InputError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    PAGE.write_text(page, encoding="utf-8")
    for experiment in BLOCK.findall(page):
        methods = methods_of(experiment)
        for tag, path in figure_paths(experiment).items():
            if figure := figures.task_curves(methods, tag, figures.styles(methods)):
                figures.save(figure, PAGE.parent / path)
    print(f"Wrote {PAGE}")


if __name__ == "__main__":
    main()
