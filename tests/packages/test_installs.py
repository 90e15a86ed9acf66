"""Each way to install gradviz, from the last commit. `make test-packages` runs these; they take minutes."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement

from tests.packages.environments import TORCH, Environment

CHECKOUT = Path(__file__).parents[2]
PROGRAM = """\
import torch
weight = torch.ones(3, requires_grad=True)
hidden = weight.exp()
hidden += 1
hidden.sum().backward()
"""
FINDING = "error: inplace-modified"


def clone(folder):
    subprocess.run(["git", "clone", "--quiet", CHECKOUT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("built")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, clone(folder / "clone")], check=True)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.fixture
def new_environment(tmp_path):
    made = []

    def make(name):
        environment = Environment(tmp_path / name)
        made.append(environment)
        cells = map(nbformat.v4.new_code_cell, ["%load_ext gradviz", f"%%gradtrace\n{PROGRAM}"])
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        notebook = nbformat.v4.new_notebook(cells=list(cells), metadata=metadata)
        nbformat.write(notebook, environment.work / "train.ipynb")
        (environment.work / "train.py").write_text(PROGRAM)
        return environment

    yield make
    for environment in made:  # each holds most of a gigabyte
        shutil.rmtree(environment.root)


def check_commands(environment):
    assert not any(map(environment.has_command, ("node", "npm", "dot")))
    for program in ("train.py", "train.ipynb"):
        said = environment.run("gradviz", "run", "--save", "run.gradtrace", program, status=1)
        assert "error[inplace-modified]" in said
    report = ("gradviz", "report", "run.gradtrace", "--format")
    assert json.loads(environment.run(*report, "json"))["findings"][0]["culprit"]["source"] == "hidden += 1"
    assert "Third-party code bundled with gradviz" in environment.run(*report, "html")
    assert "needs Graphviz's `dot`" in environment.run(*report, "svg", status=2)


def test_the_wheel_ships_the_notices_of_bundled_code(built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        notices = [wheel.read(name).decode() for name in wheel.namelist() if "THIRD-PARTY-NOTICES" in name]
    assert len(notices) == 2  # beside the widget's bundle, and beside the extension's
    for name in ("preact", "uplot", "d3-zoom", "wasm-graphviz", "Graphviz", "Expat"):
        assert all(name in text for text in notices)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_jupyterlab_shows_a_finding(source, request, new_environment):
    if source == "git":
        requirements = [f"git+{CHECKOUT.as_uri()}", "jupyterlab"]
    else:
        requirements = [f"{request.getfixturevalue('built')[source]}[lab]"]
    environment = new_environment(source)
    environment.install(TORCH, *requirements)
    check_commands(environment)
    environment.see_in_browser("lab", "lab/tree/train.ipynb", FINDING)


def test_notebook_7_and_jupyterlab_with_the_kernel_in_another_environment(built, new_environment):
    kernel, server = new_environment("kernel"), new_environment("server")
    kernel.install(TORCH, "ipykernel", built["wheel"])
    assert not kernel.has_command("jupyter-lab")
    kernel.run("python", "-m", "ipykernel", "install", "--prefix", server.root / "kernels")
    server.variables["JUPYTER_PATH"] = str(server.root / "kernels" / "share" / "jupyter")
    server.install("notebook>=7,<8", "anywidget")
    server.install("--no-deps", built["wheel"])
    server.run("python", "-c", "import torch", status=1)
    server.see_in_browser("lab", "lab/tree/train.ipynb", FINDING)
    server.see_in_browser("notebook", "notebooks/train.ipynb", FINDING)


def test_the_oldest_versions_that_are_declared(built, new_environment):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    declared = map(Requirement, project["dependencies"] + project["optional-dependencies"]["lab"])
    oldest = [
        f"{requirement.name}=={bound.version}"
        for requirement in declared
        for bound in requirement.specifier
        if bound.operator == ">=" and requirement.name != "torch"
    ]
    environment = new_environment("oldest")
    environment.install(TORCH, built["wheel"], *oldest)
    check_commands(environment)
    environment.see_in_browser("lab", "lab/tree/train.ipynb", FINDING)


def test_installing_beside_colab_s_packages_changes_none_of_them(built, new_environment):
    environment = new_environment("colab")
    environment.install(TORCH, "--requirement", CHECKOUT / "tests/notebook/colab/requirements.txt")
    freeze = ("python", "-m", "pip", "freeze")
    before = set(environment.run(*freeze).splitlines())
    environment.install(built["wheel"])
    assert before < set(environment.run(*freeze).splitlines())
    check_commands(environment)


def test_binder_opens_on_the_tour_with_the_sidebar_shown(new_environment):
    """The steps of repo2docker, without its container. torch comes from pip's usual sources."""
    environment = new_environment("binder")
    repository = clone(environment.work / "repository")
    lines = (repository / "binder" / "requirements.txt").read_text().splitlines()
    environment.install(*(line.removesuffix("+cpu") for line in lines if not line.startswith(("#", "-"))))
    environment.run("binder/postBuild", cwd=repository)
    environment.see_in_browser(
        "lab", "lab", "error: nonfinite", "--sidebar-is-open", launcher=["binder/start"], cwd=repository
    )
