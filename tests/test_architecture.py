"""The import rules of docs/architecture.md."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = "prometheus_reward"
LAYERS = (
    "errors results runtime rows engines prompts judging judge rewards tables jobs reports audit versus "
    "integrations cli"
)
SOURCES = sorted(path for folder in ("reward", "trainers") for path in (ROOT / folder).rglob("*.py"))


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield node.module.split(".")
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def module_of(path):
    return list(path.relative_to(ROOT).with_suffix("").parts[1:])


def check_imports(path):
    own, layers = module_of(path), LAYERS.split()
    for imported in imported_modules(path):
        if own[0] == PACKAGE:
            assert imported[0] != "prometheus_train", path
            assert imported[0] != "torch" or own[1:3] == ["engines", "local"], path
        if imported[0] != PACKAGE or len(imported) == 1:
            continue
        if own[0] == PACKAGE and own[1] != "__init__":
            assert layers.index(imported[1]) <= layers.index(own[1]), f"{path} imports from a later layer"
        is_folder = ROOT.joinpath("reward", *imported).is_dir()
        is_sibling = imported[:-1] == own[:-1]
        assert is_folder or is_sibling or len(imported) == 2, f"{path} reaches into another folder"


def test_layers_import_only_earlier_layers_and_only_through_their_folders():
    assert len(SOURCES) > 50
    for path in SOURCES:
        check_imports(path)
