"""What the user sees of a sweep: a bar while it runs, and a summary at the end."""

from collections.abc import Sequence

from tqdm import tqdm

from benchmark.sweep.run import Run


class Progress:
    """One bar over the agent steps of all the runs, and the record of those that have ended."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.steps = {run: run.logged_step() for run in runs}  # of the runs that have not ended
        self.finished: list[Run] = []
        self.failures: list[str] = []
        total = sum(run.steps for run in runs)
        self.bar = tqdm(total=total, initial=sum(self.steps.values()), unit="step", unit_scale=True, smoothing=0)

    def refresh(self) -> None:
        for run in self.steps:
            self.advance(run, run.logged_step())

    def advance(self, run: Run, step: int) -> None:
        if step > self.steps[run]:
            self.bar.update(step - self.steps[run])
            self.steps[run] = step

    def end(self, run: Run, failure: str | None) -> None:
        """Record that a run has finished, or with `failure`, how it ended instead."""
        self.advance(run, run.steps)
        del self.steps[run]
        if failure:
            last_line = ["", *run.log_tail().splitlines()][-1]
            self.failures.append(f"Failed: {run.folder.name} ({failure})\n  log: {run.log}\n  {last_line}".strip())
        else:
            self.finished.append(run)
        self.bar.set_postfix_str(self.counts())
        self.bar.write(f"{run.folder.name} {'failed' if failure else 'finished'}")

    def counts(self) -> str:
        return f"{len(self.finished)} finished, {len(self.failures)} failed, {len(self.steps)} left"

    def summarize(self) -> None:
        self.bar.close()
        print(*self.failures, self.counts() + ".", sep="\n")
