"""The package and the library are built in layers, and a file uses only its own layer or a lower one."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

from humming._facade import ALIASES

ROOT = Path(__file__).parents[2]

# From the lowest layer to the highest. Each name is a file or a folder of humming/.
FORMATS = ("_device", "dtypes", "config", "activation")
STANDARD_TENSORS = ("standard", "quantize", "hadamard", "checkpoint")
OPERATORS = ("_ops", "_autograd", "_autocast", "_planner", "planner")
FUNCTIONS = ("_functional", "experts")
MODULES = ("_module", "_projections", "linear", "moe", "mlp", "router", "_join", "_shared_expert")
ADAPTERS = ("marlin", "vllm", "model")
COMMANDS = ("cli", "__main__")
FACADES = ("__init__", "_facade", "forward", "layer", "transform", "schema", "ops", "tune", "utils")
LAYERS = (FORMATS, STANDARD_TENSORS, OPERATORS, FUNCTIONS, MODULES, ADAPTERS, COMMANDS, FACADES)
LEVELS = {part: level for level, layer in enumerate(LAYERS) for part in layer}

# vLLM imports its enums from humming.config, which therefore passes them on.
EXCEPTION = ("humming.config", "humming.vllm.enums")
# These may use nothing else of the package, because they are imported before their layer is needed.
SELF_CONTAINED = ("humming.vllm.enums", "humming.vllm.__init__", "humming.model.hook")

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in sorted(ROOT.glob("humming/**/*.py"))
}


def part_of(module):
    """The file or folder of humming/ that holds a module. Any other name comes from the package's own facade."""
    if module == "humming.model.__init__":
        return "__init__"  # It is a facade too, so that importing the hook does not import the rest of its folder.
    part = ALIASES.get(module, module).partition(".")[2].partition(".")[0]
    return part if part in LEVELS else "__init__"


def imports_of(module, source):
    """The names in the package that a module imports, wherever the import stands, also through `import_module`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                names += [f"humming.{alias.name}" for alias in node.names] if origin == "humming" else [origin]
            case ast.Call(func=ast.Name("import_module") | ast.Attribute(attr="import_module")):
                names += [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
    return [name for name in names if name.partition(".")[0] == "humming"]


def may_import(module, imported):
    if module in SELF_CONTAINED:
        return False
    part, imported_part = part_of(module), part_of(imported)
    if part in ADAPTERS and imported_part in ADAPTERS:
        return part == imported_part
    return LEVELS[imported_part] <= LEVELS[part] or (module, imported) == EXCEPTION


def forbidden_imports(module, source):
    return [imported for imported in imports_of(module, source) if not may_import(module, imported)]


def only_passes_names_on(statement):
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
            return True
        case ast.Assign([ast.Name("__all__")]) | ast.Assign(
            [ast.Name("__getattr__")], ast.Call(ast.Name("lazy_names"))
        ):
            return True
        case ast.If(ast.Name("TYPE_CHECKING"), body, []):
            return all(map(only_passes_names_on, body))
    return False


def own_statements(source):
    return [ast.unparse(statement) for statement in ast.parse(source).body if not only_passes_names_on(statement)]


def test_every_module_has_a_layer():
    assert {module.split(".")[1] for module in SOURCES} | {"_planner"} == LEVELS.keys()  # the planner's is compiled


def test_no_module_imports_a_higher_layer_or_another_adapter():
    found = {module: forbidden_imports(module, source) for module, source in SOURCES.items()}
    assert {module: names for module, names in found.items() if names} == {}


def test_facades_only_pass_names_on():
    facades = [module for module in SOURCES if part_of(module) in FACADES and module != "humming._facade"]
    found = {module: own_statements(SOURCES[module]) for module in facades}
    # The package itself also checks its installation, and arranges to register with transformers.
    calls = [statement.partition("(")[0] for statement in found.pop("humming.__init__")]
    assert calls == ["humming_guard.check_folder", "import_after"]
    assert {module: statements for module, statements in found.items() if statements} == {}


@pytest.mark.parametrize(
    ("module", "source", "is_allowed"),
    [
        ("humming.linear", "from humming import _ops, dtypes", True),
        ("humming.linear", "import humming.moe, humming_guard, torch", True),
        ("humming.vllm.calls", "from . import fused", True),
        ("humming.config", "from humming.vllm.enums import GemmType", True),
        ("humming.config", "from humming.vllm.errors import refusing", False),
        ("humming.dtypes", "from humming.vllm.enums import GemmType", False),
        ("humming.quantize", "from humming import dtypes, _ops", False),
        ("humming.linear", "def load():\n    from humming.model import load_model", False),
        ("humming.linear", "importlib.import_module('humming.cli.bench')", False),
        ("humming.linear", "import humming.timing", False),
        ("humming.vllm.calls", "from ..marlin import mul", False),
        ("humming.model.hook", "from humming.model import names", False),
        ("humming.cli.bench", "from humming import Linear", False),
        ("humming.cli.bench", "import humming", False),
    ],
)
def test_the_check_of_imports(module, source, is_allowed):
    assert (forbidden_imports(module, source) == []) == is_allowed


@pytest.mark.parametrize("source", ["def f(): pass", "class C: pass", "limit = 3", "if TYPE_CHECKING:\n    limit = 3"])
def test_the_check_of_facades(source):
    assert own_statements(source) == [ast.unparse(ast.parse(source))]


# ---- The C++ library ----

FOLDERS = ("common", "quant", "gemm", "moe", "instances", "planner", "launch", "cpu", "bindings", "bench", "tests")
INCLUDES = {
    str(path.relative_to(ROOT / "csrc")): re.findall(r'^#include ["<](.*)[">]', path.read_text(), re.MULTILINE)
    for path in ROOT.glob("csrc/**/*")
    if path.suffix in (".h", ".cpp", ".cuh", ".cu")
}


def folder_of(file):
    return file.partition("/")[0]


def all_includes(file):
    return {name for direct in INCLUDES.get(file, []) for name in (direct, *all_includes(direct))}


def test_no_folder_includes_a_later_one():
    assert {folder_of(file) for file in INCLUDES} == set(FOLDERS)
    pairs = [(file, name) for file, names in INCLUDES.items() for name in names if name in INCLUDES]
    assert ("launch/gemm.cu", "launch/dispatch.h") in pairs
    assert [pair for pair in pairs if FOLDERS.index(folder_of(pair[0])) < FOLDERS.index(folder_of(pair[1]))] == []


@pytest.mark.parametrize(
    ("pattern", "folders"),
    [
        (r"\.cuh$|^cuda", {"common", "quant", "gemm", "moe", "instances", "launch", "bench", "tests"}),
        (r"^(torch|pybind11)/", {"bindings"}),
    ],
    ids=["device code", "torch"],
)
def test_the_folders_that_include(pattern, folders):
    assert {
        folder_of(file) for file in INCLUDES if any(re.search(pattern, name) for name in all_includes(file))
    } == folders
