"""The import rules of docs/architecture.md."""

import ast
from collections import Counter

from paths import ROOT

PACKAGE = "prometheus_reward"
LAYERS = (
    "errors results private_names runtime rows engines prompts backends judging judge rewards tables jobs reports "
    "audit versus integrations cli"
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
            assert imported[0] != "torch" or own[1:3] in (["engines", "local"], ["private_names"]), path
        if imported[0] != PACKAGE or len(imported) == 1:
            continue
        if own[0] == PACKAGE and own[1] != "__init__":
            assert layers.index(imported[1]) <= layers.index(own[1]), f"{path} imports from a later layer"
        is_folder = ROOT.joinpath("reward", *imported).is_dir()
        is_sibling = imported[:-1] == own[: len(imported) - 1]  # Or in a folder around this one.
        assert is_folder or is_sibling or len(imported) == 2, f"{path} reaches into another folder"


def test_layers_import_only_earlier_layers_and_only_through_their_folders():
    assert len(SOURCES) > 50
    for path in SOURCES:
        check_imports(path)


def test_nothing_above_the_seam_knows_how_the_judge_runs():
    for path in SOURCES:
        own = module_of(path)
        if own[1] in ("prompts", "judging", "judge", "rewards", "audit", "reports", "watch"):
            from_engines = {
                alias.name
                for node in ast.walk(ast.parse(path.read_bytes()))
                if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{PACKAGE}.engines")
                for alias in node.names
            }
            assert from_engines <= {"Completion", "Samples"}, path  # These are the policy's.
        if own[1] != "backends":
            assert "backend.engine" not in path.read_text(), path


def test_no_two_modules_or_classes_have_one_name():
    modules = [path.stem for path in SOURCES if not path.stem.startswith("__")]
    trees = [ast.parse(path.read_bytes()) for path in SOURCES]
    classes = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(modules + classes).items() if count > 1] == []


def test_each_package_keeps_other_libraries_private_names_in_one_module():
    of_our_base_classes = {"_check_columns", "_needs_whole_groups", "_reward", "_row", "_scoring"}
    for path in SOURCES:
        if path.stem in ("internals", "private_names"):
            continue
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)} | {"_replace"}
        own |= {node.id for node in nodes if isinstance(node, ast.Name)}
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        private = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.startswith("__")}
        assert private <= own | of_our_base_classes, path
