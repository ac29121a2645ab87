"""Every command and snippet of the manual runs, its links lead somewhere, and its reference is up to date."""

import re
import runpy
import shutil
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pandapower
import pandapower.networks as pn
import pytest
import simbench
import yaml

import gridgnn
from gridgnn.datasets.recipe import Recipe
from tests.conftest import ROOT, cli
from tests.manual import PAGES, run_page

WITH_CODE = [page for page in PAGES if re.search("^```(sh|python)$", page.read_text("utf-8"), re.M)]
PRINTED = {
    "data.md": ["case14 in data/case14", "case118 in data/case118"],
    "performance.md": [
        "lightsim2grid",
        "`runpp` loop",
        "the plain way",
        "unrolled CG",
        "`GCNConv`",
        "one thread",
    ],
}


@pytest.fixture
def tiny(monkeypatch, no_page, quick_scenarios):
    monkeypatch.setattr(Recipe, "sizes", lambda *_: {"train": 16, "val": 8, "test": 16})
    monkeypatch.setattr("gridgnn.training.modules.DEFAULT_PASSES", 3)
    whole_year = simbench.get_simbench_net

    def two_hours(code):
        net = whole_year(code)
        net.profiles = {name: table[:8] for name, table in net.profiles.items()}
        return net

    monkeypatch.setattr(simbench, "get_simbench_net", two_hours)


@pytest.fixture
def readers_files(runs, reference, tmp_path, monkeypatch):
    """What the pages take a reader to have. Returns the values of their placeholders."""
    shutil.copytree(ROOT / "configs", "configs")
    pandapower.to_json(pn.case14(), "my_grid.json")
    shutil.copy(reference / "grids/pglib_opf_case14_ieee.m", "my_grid.m")
    shutil.copy(reference / "grids/case_RTS_GMLC.m", "regional.m")
    Path("year.csv").write_text("time,scale\n1,0.8\n2,0.9\n")
    for name in ("consensus", "rational"):
        shutil.copytree(runs, f"runs/{name}")
    monkeypatch.syspath_prepend(tmp_path)
    for own in ("mine", "losses"):
        monkeypatch.delitem(sys.modules, own, raising=False)
    yield {"FOLDER": str(reference / "solved/graphkit_case14"), "GRID": "my_grid.m"}
    for own in ("mine", "losses"):
        sys.modules.pop(own, None)


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as own:
        yield own.scheduler_address


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
@pytest.mark.usefixtures("tiny")
def test_a_page_runs(page, readers_files, request, capsys):
    if (scheduler := "tcp://head-node:8786") in page.read_text("utf-8"):
        readers_files[scheduler] = request.getfixturevalue("cluster")
    run_page(page, readers_files)
    printed = capsys.readouterr().out
    assert all(part in printed for part in PRINTED.get(page.name, ()))
    if page.name == "planner.md":  # which trains nothing, and so runs at its real size
        quoted = "".join(re.findall(r"^```text\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
        assert set(quoted.splitlines()) - set(printed.splitlines()) == {"…"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_listed():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken
    assert all(f"(docs/{page.name})" in PAGES[0].read_text("utf-8") for page in PAGES[1:])


def test_the_reference_is_that_of_the_docstrings_and_has_every_public_name():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert page == (ROOT / "docs/reference.md").read_text("utf-8"), "Run python docs/make_reference.py"
    assert all(f"`gridgnn.{name}`" in page for name in gridgnn.__all__)


def test_the_version_is_the_changelogs(capsys):
    cli("--version")
    assert capsys.readouterr().out == f"gridgnn {gridgnn.__version__}\n"
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == version("gridgnn")


def test_pre_commit_has_the_checks_of_ci():
    hooks = yaml.safe_load((ROOT / ".pre-commit-config.yaml").read_text())["repos"][0]["hooks"]
    checks = re.search(r"^lint\(\) {\n(.*?)^}", (ROOT / ".ci/run").read_text(), re.M | re.S)[1]
    assert [hook["entry"] for hook in hooks] == [line.strip() for line in checks.splitlines()]


def test_no_two_classes_share_a_name():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "gridgnn").rglob("*.py"))
    names = Counter(re.findall(r"^(?:class )?([A-Z][a-z]\w*)(?:[(:]| =)", sources, re.M))
    assert {name for name, count in names.items() if count > 1} <= {"Outcome"}  # a type variable
