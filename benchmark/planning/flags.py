"""The flags that every study has, and the checks that refuse bad ones before any work starts."""

import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

import tyro


class Rule(NamedTuple):
    """What a flag's value must be. NaN fails every comparison, and so every rule."""

    description: str
    holds: Callable[[float], bool]


POSITIVE = Rule("positive and finite", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: value >= 0)
PROBABILITY = Rule("between 0 and 1", lambda value: 0 <= value <= 1)
FRACTION = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
DISCOUNT = Rule("above 0 and below 1", lambda value: 0 < value < 1)


@dataclass
class StudyArgs:
    out: Path = Path("reports/planning")
    """Directory for the figure and the numbers behind it."""
    seed: int = 0
    """The first seed."""
    num_seeds: int = 10
    """Seeds behind each point of the figure."""

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.num_seeds)

    def check(self) -> None:
        self.require(NOT_NEGATIVE, "seed")
        self.require(POSITIVE, "num_seeds")

    def require(self, rule: Rule, *names: str) -> None:
        """Refuse the command unless each named flag obeys `rule`. A list needs at least one value, and all must."""
        for name in names:
            flag, given = "--" + name.replace("_", "-"), getattr(self, name)
            values = given if isinstance(given, tuple) else (given,)
            if not values:
                refuse(f"{flag} needs at least one value")
            for value in values:
                if not rule.holds(value):
                    refuse(f"{flag} must be {rule.description}, not {value}")


def parse[Args: StudyArgs](args_class: type[Args], argv: list[str] | None) -> Args:
    """Read and check the command line, then make sure that the results can be written."""
    args = tyro.cli(args_class, args=argv)
    args.check()
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.out).close()
    except OSError as error:
        refuse(f"--out must be a directory that can be written to, not {args.out} ({error.strerror})")
    return args


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)
