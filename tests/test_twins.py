"""The scripts import nothing from each other, so what they share stands in both. It must not drift apart."""

import ast
from pathlib import Path

import fnc_atari
import fnc_dmc
from benchmark.report.methods import NOT_HYPERPARAMETERS

MARKER = "# Everything below is the same in fnc_atari.py and fnc_dmc.py."
PARTICULAR = """Args Player Batch ReplayBuffer reset_due Agent train replay_shape evaluate resolve spelling describe
    versions play"""
ATARI, DMC = (Path(script.__file__).read_text() for script in (fnc_atari, fnc_dmc))


def definitions(source):
    lines = source.splitlines()
    named = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return {n.name: lines[min(part.lineno for part in [n, *n.decorator_list]) - 1 : n.end_lineno] for n in named}


def test_functions_with_the_same_name_have_the_same_source():
    atari, dmc = definitions(ATARI), definitions(DMC)
    twins = atari.keys() & dmc.keys() - set(PARTICULAR.split())
    assert {"dormancy_scores", "reactivate", "momentum_update", "augment", "write_atomically"} <= twins
    assert [name for name in twins if atari[name] != dmc[name]] == []


def test_the_plumbing_and_its_flags_are_the_same():
    assert ATARI.split(MARKER)[1] == DMC.split(MARKER)[1]
    flags = [source.split("# Files and hardware")[1].split("\n\n\n")[0] for source in (ATARI, DMC)]
    assert flags[0] == flags[1]


def test_a_report_pools_runs_that_differ_only_in_what_may_change_on_resuming():
    assert set(fnc_atari.RUNTIME.split()) <= NOT_HYPERPARAMETERS <= vars(fnc_atari.Args()).keys()
