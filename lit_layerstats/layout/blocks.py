"""Hidden layers and their stacks, before they have names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lit_layerstats.layout import words
from lit_layerstats.layout.keys import UniqueNames, legal_name
from lit_layerstats.layout.tree import Leaf, Node

_LAYERS_SUFFIX = re.compile(r"_?(layers?|blocks?)_?$")


@dataclass(frozen=True)
class Block:
    """One hidden layer: usually one module, but parallel lists and flat networks give it several."""

    index: int
    nodes: tuple[Node, ...]
    members: tuple[tuple[Leaf, str], ...]
    """Each parameter with its path inside the layer."""
    output: Node | None


@dataclass(frozen=True)
class Stack:
    path: str
    blocks: tuple[Block, ...]


def block_of(index: int, node: Node) -> Block:
    return Block(index, (node,), tuple((leaf, node.inside(leaf.path)) for leaf in node.leaves), last_called(node))


def joined_block(index: int, parts: Sequence[tuple[str, Node]], output: Node) -> Block:
    """A layer made of several modules, each under the name given."""
    members = ((leaf, f"{name}.{node.inside(leaf.path)}") for name, node in parts for leaf in node.leaves)
    return Block(index, tuple(node for _, node in parts), tuple(members), last_called(output))


def last_called(node: Node) -> Node | None:
    """`node`, or for a bare list, which is never called, its last module."""
    while not node.is_callable:
        if not node.children:
            return None
        node = next(reversed(node.children.values()))
    return node


def stack_names(stacks: Sequence[Stack]) -> list[str]:
    """`layer` for an only stack; else the first parts of their paths that tell them apart."""
    if len(stacks) == 1:
        return ["layer"]
    paths = [stack.path.split(".") for stack in stacks]
    while paths and all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    unique, names = UniqueNames(), []
    for path in paths:
        length = 1
        while length < len(path) and any(other is not path and other[:length] == path[:length] for other in paths):
            length += 1
        kept = [part for part in path[:length] if part not in words.LAYERS]
        names.append(unique.claim(legal_name(_LAYERS_SUFFIX.sub("", "_".join(kept)) or "layer")))
    return names
