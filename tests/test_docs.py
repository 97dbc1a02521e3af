"""The flags, functions, files and examples that the docs name are real."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import fnc_atari
import fnc_dmc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = """fnc_atari fnc_dmc benchmark.speed benchmark.results_page benchmark.sweep.__main__
    benchmark.report.__main__ benchmark.planning.maze benchmark.planning.four_rooms benchmark.planning.divergence"""


def flags_of(module):
    names = [field.name.replace("_", "-") for field in fields(importlib.import_module(module).Args)]
    return {"--help", *(f"--{name}" for name in names), *(f"--no-{name}" for name in names)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_are_real(page):
    text, real = page.read_text(), set().union({"--logdir", "--no-deps"}, *map(flags_of, COMMANDS.split()))
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) <= real
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_training_commands_parse():
    text = "\n".join(page.read_text() for page in PAGES)
    commands = re.findall(r"python (fnc_atari|fnc_dmc)\.py([^`\n#]*)", text)
    assert len(commands) >= 8
    for module, flags in commands:
        assert {word for word in shlex.split(flags) if word.startswith("--")} <= flags_of(module)
        if not re.search("--help|--eval-only", flags):
            importlib.import_module(module).parse(shlex.split(flags))


def test_the_walk_through_names_real_functions():
    names = set(re.findall(r"`([A-Za-z_]+(?:\.[a-z_]+)?)`", (ROOT / "docs/algorithm.md").read_text()))
    assert len(names) > 20
    for name in names - {"head", "all", "code", "FNC_REFERENCE_DIR"}:
        owner, _, member = name.partition(".")
        assert any(hasattr(getattr(s, owner, None), member or "__name__") for s in (fnc_atari, fnc_dmc)), name


@pytest.mark.parametrize("page", ["dnr.md", "presets.md"])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["result"]["score"] < -15 if page == "presets.md" else "assert" in example


@pytest.mark.parametrize(("script", "flags"), [(fnc_atari, "--preset der"), (fnc_dmc, "--env-id finger-spin")])
def test_a_script_copied_alone_under_another_name_trains(script, flags, tmp_path):
    shutil.copy(script.__file__, tmp_path / "mine.py")
    flags += " --total-timesteps 30 --learning-starts 28 --batch-size 2 --eval-episodes 0 --no-compile"
    subprocess.run([sys.executable, "-E", "mine.py", *flags.split()], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("runs/*/result.json"))) == 1
    assert not re.search(r"^\s*(from|import) (fnc_|benchmark|\.)", Path(script.__file__).read_text(), re.MULTILINE)
