"""Stacks as the user's patterns give them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lit_layerstats.layout import words
from lit_layerstats.layout.blocks import Block, Stack, block_of, joined_block
from lit_layerstats.layout.patterns import find_matches
from lit_layerstats.layout.stacks import find_stacks
from lit_layerstats.layout.tree import Leaf, Node

_Numbered = list[tuple[tuple[int, ...], Node]]


def _nodes(node: Node) -> Iterator[Node]:
    for child in node.children.values():
        yield child
        yield from _nodes(child)


def _place(match: re.Match[str]) -> tuple[str, tuple[int, ...]]:
    """The path up to the first index, which names the stack, and the indices."""
    stack = match.string[: match.start(1)].rstrip("._") if match.groups() else ""
    return stack, tuple(map(int, match.groups()))


def _numbers(places: Sequence[tuple[int, ...]]) -> Sequence[int]:
    """The index in the path where that is all that tells the layers apart, else their positions."""
    is_simple = all(len(place) == 1 for place in places) and len(set(places)) == len(places)
    return [place[0] for place in places] if is_simple else range(len(places))


def stacks_from_layers(root: Node, patterns: Sequence[str]) -> list[Stack]:
    nodes = {node.path: node for node in _nodes(root)}
    places: dict[Node, tuple[str, tuple[int, ...]]] = {}
    for pattern in patterns:
        for match in find_matches("layers", pattern, nodes):
            places.setdefault(nodes[match.string], _place(match))
    stacks: dict[str, _Numbered] = defaultdict(list)
    for node in nodes.values():
        if node in places and not any(above in places for above in node.lineage() if above is not node):
            stacks[places[node][0]].append((places[node][1], node))
    result = []
    for path, entries in stacks.items():
        entries.sort(key=lambda entry: entry[0])
        numbers = _numbers([place for place, _ in entries])
        result.append(Stack(path, tuple(block_of(n, node) for n, (_, node) in zip(numbers, entries, strict=True))))
    return result


def stacks_from_components(
    root: Node, components: Sequence[tuple[str, str, str]], given: list[Stack] | None
) -> tuple[list[Stack], dict[Leaf, str]]:
    """Stacks that hold only the listed parameters, under the names given, and the component of each."""
    leaves = {leaf.path: leaf for leaf in root.leaves}
    listed: dict[Leaf, tuple[str, str, re.Match[str]]] = {}
    for component, name, pattern in components:
        for match in find_matches("components", pattern, leaves, with_contents=True):
            listed.setdefault(leaves[match.string], (component, name, match))
    if given is None:
        indexed = all(match.groups() for _, _, match in listed.values())
        given = _stacks_at_indices(root, listed) if indexed else find_stacks(root)

    def narrowed(block: Block) -> Block:
        return replace(block, members=tuple((leaf, listed[leaf][1]) for leaf, _ in block.members if leaf in listed))

    stacks = [Stack(s.path, tuple(block for block in map(narrowed, s.blocks) if block.members)) for s in given]
    placed = {leaf for stack in stacks for block in stack.blocks for leaf, _ in block.members}
    if stray := next((leaf for leaf in listed if leaf not in placed), None):
        raise ValueError(
            f"components lists {stray.path!r}, which is in no hidden layer: put {{}} in its path where the layer's "
            "index stands, or say with `layers=` where the blocks are"
        )
    chosen = {leaf: "bias" if words.is_bias(leaf.name) else entry[0] for leaf, entry in listed.items()}
    return [stack for stack in stacks if stack.blocks], chosen


def _stacks_at_indices(root: Node, listed: dict[Leaf, tuple[str, str, re.Match[str]]]) -> list[Stack]:
    """A layer is the module whose name holds the path's last index."""
    layers: dict[str, dict[tuple[int, ...], list[Leaf]]] = defaultdict(lambda: defaultdict(list))
    kinds: dict[str, set[str]] = defaultdict(set)
    for leaf in root.leaves:
        if leaf in listed:
            stack, place = _place(listed[leaf][2])
            layers[stack][place].append(leaf)
            kinds[stack].add(listed[leaf][0])
    if len(kinds) > 1 and sum(map(len, kinds.values())) == len(set().union(*kinds.values())):
        # No two lists share a component, so they run in parallel: `attentions.{}` and `ffns.{}`.
        merged: dict[tuple[int, ...], list[Leaf]] = defaultdict(list)
        for by_place in layers.values():
            for place, members in by_place.items():
                merged[place] += members
        layers = {"": merged}

    def block(number: int, members: list[Leaf]) -> Block:
        nodes = list(dict.fromkeys(_module_at(leaf, listed[leaf][2]) for leaf in members))
        joined = joined_block(number, [(node.name, node) for node in nodes], nodes[-1])
        # Where the index is in a parameter's own name, no module gives the layer's output.
        is_whole = all(listed[leaf][2].end(listed[leaf][2].re.groups) <= len(leaf.owner.path) for leaf in members)
        return replace(
            joined, members=tuple((leaf, "") for leaf in members), output=joined.output if is_whole else None
        )

    stacks = []
    for path, by_place in layers.items():
        places = sorted(by_place)
        blocks = (block(number, by_place[place]) for number, place in zip(_numbers(places), places, strict=True))
        stacks.append(Stack(path, tuple(blocks)))
    return stacks


def _module_at(leaf: Leaf, match: re.Match[str]) -> Node:
    end = match.end(match.re.groups)
    return next((node for node in reversed(list(leaf.owner.lineage())) if len(node.path) >= end), leaf.owner)
