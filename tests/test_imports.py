"""Each package imports only from the packages before it, and no module is part of a cycle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import jspikeslab as jss

SOURCE_ROOT = Path(jss.__file__).parent
PACKAGE_ORDER = [
    "core",
    "io",
    "data",
    "priors",
    "families",
    "presets",
    "simulate",
    "missing",
    "kernels",
    "adaptation",
    "inference",
    "execution",
    "posterior",
    "diagnostics",
    "penalized",
    "api",
    "study",
    "integrations",
    "sklearn",
    "__main__",
]


def get_module_name(path):
    parts = path.relative_to(SOURCE_ROOT.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULE_PATHS = {
    get_module_name(path): path
    for path in sorted(SOURCE_ROOT.rglob("*.py"))
    if path != SOURCE_ROOT / "__init__.py"
}


def find_imported_modules(module):
    """Return the library's modules that `module` imports, in functions and for typing too."""
    path = MODULE_PATHS[module]
    package = get_module_name(path.with_name("__init__.py"))
    imported = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            submodules = (f"{source}.{alias.name}" for alias in node.names)
            imported |= {name if name in MODULE_PATHS else source for name in submodules}
    return imported & MODULE_PATHS.keys()


@pytest.fixture(scope="module")
def import_graph():
    return {module: find_imported_modules(module) for module in MODULE_PATHS}


def get_package_index(module):
    return PACKAGE_ORDER.index(module.split(".")[1])


def test_import_graph_resolves_relative_imports(import_graph):
    expected = {"jspikeslab.kernels.protocol", "jspikeslab.core.control_flow"}
    assert expected <= import_graph["jspikeslab.kernels.chain"]


def test_packages_import_only_from_earlier_packages(import_graph):
    violations = [
        f"{module} imports {imported}"
        for module, imports in import_graph.items()
        for imported in sorted(imports)
        if get_package_index(imported) > get_package_index(module)
    ]
    assert not violations, "\n".join(violations)


def test_no_module_is_in_an_import_cycle(import_graph):
    order = list(TopologicalSorter(import_graph).static_order())  # raises CycleError
    assert sorted(order) == sorted(MODULE_PATHS)


def test_type_checkers_see_the_objects_that_are_imported_lazily():
    tree = ast.parse((SOURCE_ROOT / "__init__.py").read_text())
    (branch,) = (node for node in tree.body if isinstance(node, ast.If))
    namespace = {"__package__": "jspikeslab"}
    exec(compile(ast.Module(branch.body, []), "__init__.py", "exec"), namespace)
    expected = {name: getattr(jss, name) for name in [*jss.__all__, "sklearn"]}
    assert {name: value for name, value in namespace.items() if name[0] != "_"} == expected
