"""Run the examples in the README, the manual and the notebooks, and check the manual's references.

The examples run in the test process, so that they share compiled programs.
"""

import ast
import json
import re
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import pytest

import jspikeslab as jss

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
NOTEBOOK_PATHS = sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb"))
# Blocks marked `py` instead of `python` are fragments, and are not run.
EXAMPLE_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RELATIVE_LINK_PATTERN = re.compile(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)")
REPOSITORY_PATH_PATTERN = re.compile(r"(?<![\w/])(?:jspikeslab|scripts|tests)/[\w/]+(?:\.\w+)?")
REFERENCE_ENTRY_PATTERN = re.compile(r"^::: jspikeslab\.([\w.]+)$", re.MULTILINE)
# Public functions return these classes, which `jspikeslab` does not export.
UNEXPORTED_RESULT_CLASSES = {"CredibleSet", "Samples", "StudyResult"}

pytestmark = pytest.mark.filterwarnings("ignore:.*non-interactive:UserWarning")


@pytest.fixture
def isolate_output(tmp_path, monkeypatch):
    """Use a temporary working directory and a non-interactive Matplotlib backend."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


def read_text(path):
    return path.read_text(encoding="utf-8")


def format_path(path):
    return path.relative_to(REPOSITORY_ROOT).as_posix()


def run_cell(source, filename, namespace):
    """Execute `source`, then render its last expression and its figures as a notebook does."""
    tree = ast.parse(source, filename)
    last_expression = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, filename, "exec"), namespace)
    if last_expression is not None:
        value = eval(compile(ast.Expression(last_expression), filename, "eval"), namespace)
        getattr(value, "_repr_html_", value.__repr__)()
    for figure_number in plt.get_fignums():
        plt.figure(figure_number).draw_without_rendering()
    plt.close("all")


def list_public_names(module):
    """Return `module.__all__`, or else the public functions and classes that `module` defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("isolate_output")
@pytest.mark.parametrize(
    "page_path",
    [path for path in PAGE_PATHS if EXAMPLE_PATTERN.search(read_text(path))],
    ids=format_path,
)
def test_page_examples_run(page_path):
    text, namespace = read_text(page_path), {"__name__": "__main__"}
    for example in EXAMPLE_PATTERN.finditer(text):
        # Leading newlines make tracebacks report the line numbers of the page.
        line_padding = "\n" * text.count("\n", 0, example.start(1))
        run_cell(line_padding + example[1], str(page_path), namespace)


@pytest.mark.slow
@pytest.mark.usefixtures("isolate_output")
@pytest.mark.parametrize("notebook_path", NOTEBOOK_PATHS, ids=lambda path: path.stem)
def test_notebook_runs_and_stores_no_output(notebook_path):
    cells = json.loads(read_text(notebook_path))["cells"]
    code_cells = [cell for cell in cells if cell["cell_type"] == "code"]
    assert code_cells
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells)
    namespace = {"__name__": "__main__"}
    for cell_number, cell in enumerate(code_cells, 1):
        filename = f"<{notebook_path.name}, code cell {cell_number}>"
        run_cell("".join(cell["source"]), filename, namespace)


def test_relative_link_targets_exist():
    broken_links = [
        (format_path(path), target)
        for path in [*PAGE_PATHS, *NOTEBOOK_PATHS]
        for target in RELATIVE_LINK_PATTERN.findall(EXAMPLE_PATTERN.sub("", read_text(path)))
        if not (path.parent / target).exists()
    ]
    assert not broken_links


def test_repository_paths_in_pages_exist():
    missing_paths = [
        (format_path(path), target)
        for path in PAGE_PATHS
        for target in REPOSITORY_PATH_PATTERN.findall(read_text(path))
        if not (REPOSITORY_ROOT / target).exists()
    ]
    assert not missing_paths


@pytest.mark.slow
def test_reference_documents_every_public_name():
    documented_names = {
        name
        for path in REPOSITORY_ROOT.glob("docs/reference/*.md")
        for name in REFERENCE_ENTRY_PATTERN.findall(read_text(path))
    }
    public_names = set()
    for name in dir(jss):
        value = getattr(jss, name)
        if isinstance(value, ModuleType):
            public_names.update(f"{name}.{member}" for member in list_public_names(value))
        else:
            public_names.add(name)

    assert public_names - documented_names == set()
    unexported_names = {name.rpartition(".")[2] for name in documented_names - public_names}
    assert unexported_names == UNEXPORTED_RESULT_CLASSES
