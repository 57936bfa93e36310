import ast
import inspect
import re

import pytest
from support import ROOT

import tfbridge


@pytest.mark.parametrize("name", tfbridge.__all__)
def test_every_public_argument_is_described(name):
    thing = getattr(tfbridge, name)
    members = inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else []
    public = [method for member, method in members if not member.startswith("_")]
    methods = [method for method in public if "tfbridge" in method.__module__]
    for documented in thing, *methods:
        assert documented.__doc__, documented
        if not (inspect.isclass(documented) and issubclass(documented, Exception)):
            arguments = set(inspect.signature(documented).parameters) - {"self"}
            # Named in backticks, or before the colon of a line under "Args:".
            quoted = re.findall(r"`\**(\w+)", documented.__doc__)
            args_section = documented.__doc__.partition("Args:")[2]
            listed = re.findall(r"^\s*([\w, *\n]+):", args_section, re.M)
            assert arguments <= {*quoted, *re.findall(r"\w+", " ".join(listed))}, documented


def test_every_module_and_every_class_without_an_underscore_has_a_docstring():
    missing = []
    for path in (ROOT / "tfbridge").rglob("*.py"):
        tree = ast.parse(path.read_text())
        classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name[0] != "_"]
        for node in tree, *classes:
            if not ast.get_docstring(node):
                missing.append(f"{path.name} {getattr(node, 'name', '')}")
    assert missing == []
