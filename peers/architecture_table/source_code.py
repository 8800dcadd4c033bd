"""Reads a module class's source for what one built model does not show."""

import ast
import functools
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

# These run before the weights are loaded, or only when a user changes the model.
NOT_INFERENCE = re.compile(r"__init__|_?(init|reset|resize|tie|prune)_|\w*weight_norm")
# A branch that tests one of these handles quantized weights, or is taken only in training.
GUARD = re.compile(r"_is_quantized|(?<!not )self\.training")


@dataclass(frozen=True)
class Child:
    """A submodule that a constructor builds under some config."""

    # In a path, # stands for any index of a list.
    path: str
    # This is a module class, or an auto class such as AutoModel.
    kind: Any
    # This is the key of the sub-config that it is built from, or "".
    config_key: str = ""


@functools.cache
def classes_in(module_name: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(Path(inspect.getfile(sys.modules[module_name])).read_text())
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def methods_of(kind: type) -> Iterator[tuple[ast.FunctionDef, dict[str, Any]]]:
    """Yield the methods that model files give a class, each with its file's globals."""
    for base in kind.__mro__:
        if base.__module__.startswith("transformers.models."):
            definition = classes_in(base.__module__).get(base.__name__)
            for node in definition.body if definition else []:
                if isinstance(node, ast.FunctionDef):
                    yield node, vars(sys.modules[base.__module__])


class Constructor:
    """Evaluates an __init__ as if every branch were taken."""

    def __init__(self, method: ast.FunctionDef, names: dict[str, Any]) -> None:
        self.names = names
        self.assigned: dict[str, list[ast.expr]] = defaultdict(list)
        for node in ast.walk(method):
            match node:
                case ast.Assign(targets=[target], value=value):
                    self.assigned[ast.unparse(target)].append(value)
                case ast.Call(func=ast.Attribute(value=target, attr="append"), args=[value]):
                    self.assigned[ast.unparse(target)].append(ast.List([value]))

    def children(self) -> Iterator[Child]:
        for target, values in self.assigned.items():
            if name := re.fullmatch(r"self\.(\w+)", target):
                for child in self.evaluate_all(values, frozenset()):
                    yield replace(child, path=name[1] + child.path)

    def evaluate_all(self, nodes: list[ast.expr], seen: frozenset[str]) -> list[Child]:
        return [child for node in nodes for child in self.evaluate(node, seen)]

    def evaluate(self, node: ast.expr, seen: frozenset[str]) -> list[Child]:
        """Return the modules that an expression may give. seen holds the locals being evaluated."""
        match node:
            case ast.IfExp(body=first, orelse=second):
                return self.evaluate_all([first, second], seen)
            case ast.List(elts=items):
                return indexed(self.evaluate_all(items, seen))
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item):
                return indexed(self.evaluate(item, seen))
            case ast.Name(id=name) if name in self.assigned and name not in seen:
                return self.evaluate_all(self.assigned[name], seen | {name})
            case ast.Call():
                return self.evaluate_call(node, seen)
        return []

    def evaluate_call(self, call: ast.Call, seen: frozenset[str]) -> list[Child]:
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        first = ast.unparse(arguments[0]) if arguments else ""
        sub_config = re.fullmatch(r"(?:self\.)?config\.([\w.]*(_config|encoder|decoder))", first)
        children = []
        for kind in self.classes(call.func):
            if kind is nn.ModuleList:
                children += self.evaluate_all(arguments, seen)
            elif kind is nn.Sequential:
                children += indexed(self.evaluate_all(arguments, seen))
            elif issubclass(kind, nn.Module) or kind.__name__.startswith("AutoModel"):
                children.append(Child("", kind, sub_config[1] if sub_config else ""))
        return children

    def classes(self, node: ast.expr) -> list[type]:
        """Return the classes that the callee of a call may be."""
        found: list[Any] = []
        match node:
            case ast.Attribute(value=owner, attr="from_config" | "_from_config"):
                found = self.classes(owner)
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                found = [getattr(self.names.get(module), name, None)]
            case ast.IfExp(body=first, orelse=second):
                found = self.classes(first) + self.classes(second)
            case ast.Name(id=name) if name in self.assigned:
                found = [kind for value in self.assigned[name] for kind in self.classes(value)]
            case ast.Name(id=name):
                found = [self.names.get(name)]
            case ast.Subscript(value=ast.Name(id=name)) if type(self.names.get(name)) is dict:
                found = list(self.names[name].values())
        return [kind for kind in found if isinstance(kind, type)]


def indexed(children: list[Child]) -> list[Child]:
    return [replace(child, path=".#" + child.path) for child in children]


@functools.cache
def possible_children(kind: type) -> tuple[Child, ...]:
    """Return the submodules that a class has under any config, such as T5's gated MLP."""
    constructors = [
        Constructor(*found) for found in methods_of(kind) if found[0].name == "__init__"
    ]
    return tuple(dict.fromkeys(child for each in constructors for child in each.children()))


def weight_owners(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.If(test=test, body=body, orelse=otherwise) if GUARD.search(ast.unparse(test)):
            inside: list[ast.AST] = [*otherwise] if "training" in ast.unparse(test) else [*body]
        case ast.Attribute(value=ast.Attribute(attr="weight"), attr="device"):
            inside = []
        case ast.Attribute(value=owner, attr="weight"):
            yield ast.unparse(owner)
            inside = []
        case _:
            inside = list(ast.iter_child_nodes(node))
    for child in inside:
        yield from weight_owners(child)


@functools.cache
def directly_read(kind: type) -> tuple[str, ...]:
    """Return expressions for the paths of the submodules whose .weight a class computes with."""
    patterns = set()
    for method, _ in methods_of(kind):
        if NOT_INFERENCE.match(method.name):
            continue
        for owner in weight_owners(method):
            variable, _, path = re.sub(r"\[[^]]*\]", ".#", owner).partition(".")
            if path:
                # A local variable may hold any submodule.
                patterns.add(("" if variable == "self" else r"(.*\.)?") + re.escape(path))
    return tuple(sorted(patterns))
