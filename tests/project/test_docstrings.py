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
    methods = [own for member, own in members if member[0] != "_" and "tfbridge" in own.__module__]
    for own in thing, *methods:
        assert own.__doc__, own
        if not (inspect.isclass(own) and issubclass(own, Exception)):
            arguments = set(inspect.signature(own).parameters) - {"self"}
            # Named in backticks, or before the colon of a line under "Args:".
            quoted = re.findall(r"`\**(\w+)", own.__doc__)
            listed = re.findall(r"^\s*([\w, *\n]+):", own.__doc__.partition("Args:")[2], re.M)
            assert arguments <= {*quoted, *re.findall(r"\w+", " ".join(listed))}, own


def test_every_module_and_every_class_without_an_underscore_has_a_docstring():
    missing = []
    for path in (ROOT / "tfbridge").rglob("*.py"):
        tree = ast.parse(path.read_text())
        classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name[0] != "_"]
        for node in tree, *classes:
            if not ast.get_docstring(node):
                missing.append(f"{path.name} {getattr(node, 'name', '')}")
    assert missing == []
