"""The rules of the package's structure, checked on its source: composition, unique names, small folders."""

import ast
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAX_MODULES = 15
PUBLIC_DESPITE_UNDERSCORE = {"_replace", "_asdict", "_fields", "_make", "_exit"}  # NamedTuple's, and os._exit
# Private names of libraries that have no public equivalent, by the only modules that may use them.
LIBRARY_INTERNALS = {
    "pdserve.models.group": {"_Options", "_devices", "_timeout"},
    "pdserve.api.http.uvicorn_server": {"_unset_keepalive_if_required"},
    "pdserve.bench.micro.kernels.attention": {"_scaled_dot_product_cudnn_attention"},
    "pdserve.bench.micro.kernels.packed": {"_scaled_mm"},
    "pdserve.bench.micro.kernels.moe_and_mla": {"_grouped_mm"},
    "pdserve.kernels.cpu": {"_is_mkldnn_bf16_supported"},
    "pdserve.kernels.cuda.attention.cudnn_prefill": {"_scaled_dot_product_cudnn_attention"},
    "pdserve.kernels.cuda.linear.block_cublas": {"_scaled_mm"},
    "pdserve.kernels.cuda.linear.projections": {"_scaled_mm"},
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_DESPITE_UNDERSCORE


@cache
def walk(tree):
    return list(ast.walk(tree))


def nodes(tree, kinds):
    return [node for node in walk(tree) if isinstance(node, kinds)]


def defined_names(tree):
    """Functions, classes, variables and attributes of `self` that a module or a class defines."""
    names = {node.name for node in nodes(tree, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}
    names |= {node.id for node in nodes(tree, ast.Name) if isinstance(node.ctx, ast.Store)}
    stores = [node for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    return names | {node.attr for node in stores if ast.unparse(node.value) == "self"}


def foreign_private_names(tree):
    """The private names that a module uses or imports, and does not define."""
    used = {node.attr for node in nodes(tree, ast.Attribute)}
    used |= {alias.name for node in nodes(tree, ast.ImportFrom) for alias in node.names}
    return set(filter(is_private, used)) - defined_names(tree)


def classes(tree):
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def ancestors(modules, module, cls):
    """The classes in `modules` that `cls` inherits from, each with its module."""
    imported = {}
    for node in nodes(modules[module], ast.ImportFrom):
        imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for base in cls.bases:
        first, dot, rest = ast.unparse(base).partition("[")[0].partition(".")
        home, _, name = (imported.get(first, f"{module}.{first}") + dot + rest).rpartition(".")
        if home in modules and (parent := classes(modules[home]).get(name)):
            yield home, parent
            yield from ancestors(modules, home, parent)


def inherited_private_names(modules):
    found = set()
    for module, tree in modules.items():
        for cls in nodes(tree, ast.ClassDef):
            for home, parent in ancestors(modules, module, cls):
                touched = defined_names(cls) | {node.attr for node in nodes(cls, ast.Attribute)}
                shared = touched & defined_names(parent) if home != module else ()
                found |= {
                    f"{module}.{cls.name}.{name}" for name in shared if is_private(name) and name != "_"
                }
    return found


def duplicated_classes(modules):
    homes = defaultdict(list)
    for module, tree in modules.items():
        for name in classes(tree):
            homes[name].append(module)
    return {name: found for name, found in homes.items() if len(found) > 1 and not is_private(name)}


@pytest.fixture(scope="module")
def modules():
    paths = sorted((ROOT / "pdserve").rglob("*.py"))
    yield {".".join(p.relative_to(ROOT).with_suffix("").parts): ast.parse(p.read_text()) for p in paths}
    walk.cache_clear()


def test_no_class_overrides_or_uses_a_private_name_of_another_modules_class(modules):
    assert inherited_private_names(modules) == set()


def test_private_names_stay_in_their_module_except_the_listed_library_internals(modules):
    found = {module: names for module, tree in modules.items() if (names := foreign_private_names(tree))}
    assert found == LIBRARY_INTERNALS


def test_no_public_class_name_is_defined_twice(modules):
    assert duplicated_classes(modules) == {}


def test_no_folder_has_too_many_modules(modules):
    sizes = Counter(module.rpartition(".")[0] for module in modules if not module.endswith("__"))
    assert {folder: size for folder, size in sizes.items() if size > MAX_MODULES} == {}


def test_the_checks_find_each_offence():
    sources = {
        "p.base": "class Base:\n def __init__(self): self._state = 0\n def _step(self): ...",
        "p.middle": "from p import base\nclass Middle(base.Base): ...",
        "p.child": "from p.middle import Middle as M\nclass Child(M):\n def _step(self): return self._state",
        "p.other": "from p.base import _helper\nclass Base: ...\nthing._hidden = thing._replace()",
    }
    modules = {name: ast.parse(source) for name, source in sources.items()}
    assert inherited_private_names(modules) == {"p.child.Child._step", "p.child.Child._state"}
    assert foreign_private_names(modules["p.other"]) == {"_helper", "_hidden"}
    assert duplicated_classes(modules) == {"Base": ["p.base", "p.other"]}
