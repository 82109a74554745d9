"""Fails if sibling modules of a crate import each other in a cycle, or against one of the stated orders.

Usage: import_cycles.py [REPOSITORY]

A module stands for everything below it. A child may use the items that its parent defines, but an item that the
parent only imports or re-exports counts as belonging to the module that it came from. Test code is left out.
Modules are found from the file tree, because some are declared by macros.
"""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

# For a parent module, children that may import only those after them, directly or through another sibling.
ORDERS = {
    "kernels::gpu": ["run", "offload", "plan", "ops", "jit", "driver"],
    "engine": ["api", "session", "load", "models", "weights"],
    # No stage of a run imports a later one. `record` holds the types that all of them share.
    "harness": ["cli", "run", "report", "analyse", "drive", "launch", "plan", "record"],
}

PARSER = Parser(Language(tree_sitter_rust.language()))
TEST_ONLY = re.compile(r"#\[cfg\((test|all\((\w+,)*test\b.*\))\)\]")
NAMES = {"identifier", "type_identifier", "crate", "super", "self", "metavariable"}

# A module is named by its crate's folder and the modules on the way to it.
Name = tuple[str, ...]
# For each module, the siblings that it uses, each with the file and line of one such use.
Graph = dict[Name, dict[Name, str]]


@dataclass
class Module:
    own_items: set[str] = field(default_factory=set)
    imports: dict[str, Name] = field(default_factory=dict)
    globs: list[Name] = field(default_factory=list)
    # Every path that its code spells, with the file and line.
    paths: list[tuple[Name, str]] = field(default_factory=list)


def text(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def segments(node: Node | None) -> Name:
    return tuple(re.findall(r"\w+", text(node).replace("r#", "")))


def use_tree(node: Node, prefix: Name = ()) -> Iterator[tuple[Name, str, Node]]:
    """Yields each path of a `use` tree, with the name that it binds: `*` for a glob."""
    match node.type:
        case "scoped_use_list" | "use_list":
            prefix += segments(node.child_by_field_name("path"))
            for child in (node.child_by_field_name("list") or node).named_children:
                yield from use_tree(child, prefix)
        case "use_wildcard":
            yield prefix + segments(node), "*", node
        case _ if not node.is_extra:
            path = prefix + segments(node.child_by_field_name("path") if node.type == "use_as_clause" else node)
            path = path[:-1] if path[-1] == "self" else path
            yield path, text(node.child_by_field_name("alias")) or path[-1], node


class Crate:
    def __init__(self, repository: Path, folder: str) -> None:
        self.modules: dict[Name, Module] = defaultdict(Module)
        self.test_modules: set[Name] = set()
        source = repository / folder / "src"
        names = {
            (folder, *file.relative_to(source).with_suffix("").parts): file
            for file in source.rglob("*.rs")
            if file != source / "main.rs"
        }
        files = {name[:-1] if name[-1] == "mod" or name[1:] == ("lib",) else name: file for name, file in names.items()}
        # Parents sort first, so a test module is known as one before its file is reached.
        for name, file in sorted(files.items()):
            if not any(name[:depth] in self.test_modules for depth in range(len(name) + 1)):
                self.read(PARSER.parse(file.read_bytes()).root_node, name, file.relative_to(repository).as_posix())
        self.modules = dict(self.modules)

    def read(self, body: Node, name: Name, file: str) -> None:
        module = self.modules[name]
        tokens = list(self.tokens(body, name, file))
        module.own_items |= {text(item.child_by_field_name("name")) for item in body.named_children}
        # Paths are read from tokens, since the arguments of a macro have no other structure.
        for start, token in enumerate(tokens):
            if token.type in NAMES and (start == 0 or tokens[start - 1].type not in ("::", ".")):
                end = start + 1
                while end + 1 < len(tokens) and tokens[end].type == "::" and tokens[end + 1].type in NAMES:
                    end += 2
                path = tuple(text(part).removeprefix("$") for part in tokens[start:end:2])
                if len(path) > 1 or module.globs:
                    module.paths.append((path, f"{file}:{token.start_point.row + 1}"))

    def tokens(self, parent: Node, name: Name, file: str) -> Iterator[Node]:
        """Yields the tokens of shipped code, and on the way records `use` declarations and inline modules."""
        module, test_only = self.modules[name], False
        for node in parent.children:
            if node.is_extra or node.type == "visibility_modifier":
                continue
            if node.type == "attribute_item" and TEST_ONLY.fullmatch("".join(text(node).split())):
                test_only = True
            elif test_only:
                test_only = node.type == "attribute_item"
                if node.type == "mod_item":
                    self.test_modules.add((*name, text(node.child_by_field_name("name"))))
            elif node.type == "use_declaration" and (tree := node.child_by_field_name("argument")):
                for path, bound, place in use_tree(tree):
                    module.paths.append((("self", *path), f"{file}:{place.start_point.row + 1}"))
                    if bound == "*":
                        module.globs.append(path)
                    else:
                        module.imports[bound] = path
            elif node.type == "mod_item":
                if body := node.child_by_field_name("body"):
                    self.read(body, (*name, text(node.child_by_field_name("name"))), file)
            elif node.children:
                yield from self.tokens(node, name, file)
            else:
                yield node

    def resolve(self, path: Name, at: Name, user: Name, seen: frozenset[tuple[Name, str]] = frozenset()) -> Name | None:
        """The module that `path`, spelled in `at`, leads to, or None for a name from outside the crate.

        It stops at the first module that does not contain `user`: where that one gets the item is its own business.
        """
        if not path or user[: len(at)] != at:
            return at
        first, rest = path[0], path[1:]
        if first in ("crate", "super", "self"):
            return self.resolve(rest, {"crate": at[:1], "super": at[:-1], "self": at}[first], user, seen)
        if at not in self.modules or (at, first) in seen:
            return None
        module, seen = self.modules[at], seen | {(at, first)}
        if (*at, first) in self.modules:
            return self.resolve(rest, (*at, first), user, seen)
        if first in module.imports:
            return self.resolve(module.imports[first] + rest, at, user, seen)
        if first in module.own_items:
            return at
        for glob in module.globs:
            source = self.resolve(glob, at, user, seen)
            if source and self.resolve((first,), source, source, seen):
                return self.resolve(path, source, user, seen)
        return None

    def graph(self) -> Graph:
        graph: Graph = defaultdict(dict)
        for user, module in self.modules.items():
            for path, place in module.paths:
                used = self.resolve(path, user, user)
                # A lone word that matches a module's name is a variable.
                if used is None or path == used[-1:]:
                    continue
                fork = next((depth for depth, (a, b) in enumerate(zip(user, used, strict=False)) if a != b), None)
                if fork is not None:
                    graph[user[: fork + 1]].setdefault(used[: fork + 1], place)
        return dict(graph)


def shortest_chain(graph: Graph, start: Name, goal: Name) -> list[Name] | None:
    chains, reached = deque([[start]]), {start}
    while chains:
        chain = chains.popleft()
        for used in sorted(graph.get(chain[-1], {})):
            if used == goal:
                return [*chain, used]
            if used not in reached:
                reached.add(used)
                chains.append([*chain, used])
    return None


def describe(title: str, graph: Graph, chain: list[Name]) -> str:
    steps = (f"\n  {graph[a][b]}: {a[-1]} uses {b[-1]}" for a, b in zip(chain, chain[1:], strict=False))
    return f"{title} in {'::'.join(chain[0][:-1])}: {' -> '.join(name[-1] for name in chain)}{''.join(steps)}"


def cycles(graph: Graph) -> Iterator[str]:
    """Describes short cycles until every import that lies on a cycle has been shown."""
    shown: set[tuple[Name, Name]] = set()
    closed = [[a, *back] for a in sorted(graph) for b in sorted(graph[a]) if (back := shortest_chain(graph, b, a))]
    for chain in sorted(closed, key=lambda chain: (chain[0][:-1], len(chain))):
        if (chain[0], chain[1]) not in shown:
            shown.update(zip(chain, chain[1:], strict=False))
            yield describe("cycle", graph, chain)


def faults(repository: Path, orders: Mapping[str, Sequence[str]]) -> list[str]:
    crates = [Crate(repository, root.parts[-3]) for root in sorted(repository.glob("*/src/lib.rs"))]
    graph = {user: used for crate in crates for user, used in crate.graph().items()}
    modules = {name for crate in crates for name in crate.modules}
    found = list(cycles(graph))
    for parent, order in orders.items():
        layers = [(*parent.split("::"), child) for child in order]
        found += [f"no module {'::'.join(layer)}, which an order names" for layer in layers if layer not in modules]
        for index, lower in enumerate(layers):
            chains = (shortest_chain(graph, lower, higher) for higher in layers[:index])
            found += [describe("wrong direction", graph, chain) for chain in chains if chain]
    return found


if __name__ == "__main__":
    report = faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent, ORDERS)
    print("\n".join(report) or "no import cycles")
    sys.exit(bool(report))
