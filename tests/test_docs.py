"""Runs the code of the README, the docs, the docstrings and the examples."""

import ast
import doctest
import importlib
import inspect
import logging
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch

import torchcal
from tests.support import ROOT, with_biased_rows
from torchcal._cli.main import main

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCUMENTED = [path for path in sorted((ROOT / "torchcal").rglob("*.py")) if ">>>" in path.read_text()]
NEEDS_A_DOWNLOAD = {"language_model.py", "pretrained.py"}
IN_NEW_PROCESSES = {"demo.py", "large_job.py"}
EXAMPLES = sorted({path.name for path in (ROOT / "examples").glob("*.py")} - NEEDS_A_DOWNLOAD - IN_NEW_PROCESSES)


def form_of(line):
    """Last digits and times vary by processor."""
    return " ".join(re.sub(r"\d+", "0", line).split())


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
@pytest.mark.sweep
def test_a_pages_code_runs_and_prints_what_it_shows_and_its_links_resolve(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__docs__"}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        if language == "output":
            assert set(map(form_of, code.splitlines())) - {"..."} <= set(
                map(form_of, capsys.readouterr().out.splitlines())
            )
        for command in re.findall(r"^\$ torchcal (.*)", code, re.MULTILINE) if language == "console" else ():
            assert main(shlex.split(command, comments=True)) == 0, command
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("path", DOCUMENTED, ids=lambda path: path.stem)
def test_docstrings(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    # `doctest.testmod` would pass over all that names a public module as its own.
    documented = ast.Module | ast.ClassDef | ast.FunctionDef
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, documented)]
    runner = doctest.DocTestRunner()
    for text in filter(None, map(ast.get_docstring, nodes)):
        runner.run(doctest.DocTestParser().get_doctest(text, dict(vars(module)), module.__name__, str(path), 0))
    assert (runner.failures, runner.tries > 0) == (0, True)


def test_every_public_function_says_what_it_returns_and_has_an_example():
    modules = [torchcal, torchcal.functional, torchcal.metrics, torchcal.decisions, torchcal.plot, torchcal.hf]
    for item in (getattr(module, name) for module in modules for name in module.__all__):
        if inspect.isfunction(item):
            assert ">>>" in item.__doc__, item
            assert "Returns:" in item.__doc__ or inspect.signature(item).return_annotation is None, item
        elif inspect.isclass(item) and issubclass(item, torch.nn.Module):
            assert ">>>" in item.__doc__, item


@with_biased_rows  # A net that trains for two epochs has a class bias.
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.sweep
def test_examples(name, tmp_path, monkeypatch, capsys):
    """In this process, which has their libraries imported already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    monkeypatch.setattr(logging.getLogger("lightning.pytorch.utilities.rank_zero"), "filters", [])  # The demo adds one.
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.search(r"\d\.\d", capsys.readouterr().out)


def output_of(*arguments, cwd):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo_in_a_new_process(tmp_path):
    assert re.search(r"\d\.\d", output_of(ROOT / "examples" / "demo.py", "--quick", cwd=tmp_path))


@pytest.mark.slow
def test_the_distributed_example_under_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = output_of(*launcher, ROOT / "examples" / "large_job.py", cwd=tmp_path)
    assert re.search(r"(?s)overconfident.*T = (1\.9|2\.0)\d+ from 20,000 rows.*photo-0\.jpg", output)


def test_every_refusal_and_warning_is_in_the_manual_under_its_code():
    source = "".join(path.read_text() for path in (ROOT / "torchcal").rglob("*.py"))
    sections = (ROOT / "docs" / "warnings.md").read_text().split("\n## ")[1:]
    refusing = r"refusal|(?:Refusal|Occupied|Busy)Error|super\(\)\.__init__"
    for section, makers in zip(sections, (refusing, "warn|Issue"), strict=True):
        rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
        assert set(re.findall(rf'\b(?:{makers})\(\s*"(\w+)"', source)) == set(re.findall(r"`(\w+)`", "".join(rows)))
