"""Finds the places where a layout may be wrong, and the override that settles each."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from torch import nn

from lit_layerstats._scopes import OUTER_DEPTHS
from lit_layerstats.layout import words
from lit_layerstats.layout.arrangement import Arrangement
from lit_layerstats.layout.keys import shared_start
from lit_layerstats.layout.outer import copies_among, find_middles, find_networks
from lit_layerstats.layout.patterns import Overrides
from lit_layerstats.layout.stacks import MAJOR_FRACTION, pattern_of, siblings_in
from lit_layerstats.layout.tree import Leaf, Node, widths_of

_MOST_NAMES = 5

_SKIP = frozenset({"skip", "shortcut", "residual"})
_MINOR_FRACTION = 0.02

_Places = Mapping[Leaf, str]
"""Each parameter's layer or outer scope."""


@dataclass(frozen=True)
class Ambiguity:
    text: str
    argument: Literal["layers", "exclude"]
    patterns: Sequence[str]

    def worded(self, given: Overrides) -> str:
        """The override repeats what was `given`, since the user pastes it in its place."""
        patterns = list(dict.fromkeys((*getattr(given, self.argument), *self.patterns)))
        return f"{self.text}:\n  {self.argument}={patterns}"


def find_ambiguities(root: Node, found: Arrangement, outer: _Places, settled: Sequence[Node]) -> Iterator[Ambiguity]:
    """`settled` are the modules that the user has said to be layers."""
    places = {leaf: f"{s.name}_{b.index}" for s in found.stacks for b in s.blocks for leaf, _ in b.members} | {**outer}
    layers = dict.fromkeys(node for stack in found.stacks for node in stack.nodes)
    for node in settled:
        layers.pop(node, None)
    networks = find_networks(root, found.stacks)
    split = [
        node
        for node in (*find_middles(root, found.stacks), *_residual_blocks(layers))
        if _is_split(node, places, layers)
    ]
    yield from _about_networks(networks, outer)
    yield from _about_depth(layers)
    if split:
        scopes = _listed(places[leaf] for node in split for leaf in node.leaves)
        if len(split) > 1:
            text = f"{_paths_of(split)} may be whole blocks, but lie in {scopes}. To make each one layer"
        else:
            text = f"{_paths_of(split)} may be one block, but lies in {scopes}. To make it one layer"
        yield Ambiguity(text, "layers", list(_as_layers(split)))
    told = {above for node in (*networks, *split, *found.attention, *found.branches) for above in node.lineage()}
    yield from _about_parts([part for part in root.top.children.values() if part not in told], outer, root)


def _listed(names: Iterable[str]) -> str:
    *most, last = dict.fromkeys(names)
    if len(most) >= _MOST_NAMES:
        last = f"{len(most) - 2} more"
        most = most[:3]
    return f"{', '.join(most)} and {last}" if most else last


def _paths_of(nodes: Iterable[Node]) -> str:
    return _listed(node.path for node in nodes)


def _about_networks(networks: Sequence[Node], outer: Mapping[Leaf, str]) -> Iterator[Ambiguity]:
    """`embedding` and `head` are one network's ends, so with several they are one's by chance, or pooled."""
    ends = {network: [leaf for leaf in network.leaves if leaf in outer] for network in networks}
    loose = [network for network in networks if ends[network]]
    if len(loose) < 2:
        return
    scopes = _listed(outer[leaf] for network in loose for leaf in ends[network])
    text = f"{_paths_of(networks)} seem to be separate networks, but their ends are pooled in {scopes}"
    copies = {copy for copy, _ in copies_among(networks)} | {n for n in networks if words.says(n.name, words.TEACHER)}
    if copies and len(copies) < len(networks):
        idle = [network for network in networks if network in copies]
        yield Ambiguity(f"{text}. To leave out {_paths_of(idle)}", "exclude", [network.path for network in idle])
    else:
        patterns = [pattern for network in loose for pattern in _ends_as_layers(network, outer)]
        if patterns:  # A network's bare parameters are no module that a pattern could name.
            yield Ambiguity(f"{text}. To make each end a layer of its own network", "layers", patterns)


def _ends_as_layers(node: Node, outer: Mapping[Leaf, str]) -> Iterator[str]:
    """All of a numbered chain, so that it stays one stack; or else each module that lies wholly outside the layers."""
    if not any(leaf in outer for leaf in node.leaves):
        return
    units = [child for child in node.children.values() if child.weights]
    chains = {pattern_of(unit) if unit.is_single and not unit.is_branch else "" for unit in units}
    chain = chains.pop() if len(chains) == 1 else ""
    if not node.is_single and chain.endswith("{}"):
        yield f"+{chain}"
    elif all(leaf in outer for leaf in node.leaves) and not any(unit.is_branch for unit in units):
        yield f"+{node.path}"
    else:
        for child in node.children.values():
            yield from _ends_as_layers(child, outer)


def _about_depth(layers: Mapping[Node, None]) -> Iterator[Ambiguity]:
    trunk = dict.fromkeys(above for node in layers for above in node.lineage())
    patterns = []
    for holder in trunk:
        if holder in layers:
            continue
        for group in siblings_in(holder):
            if group.items[0].is_branch or trunk.keys().isdisjoint(group.items):
                continue
            if group.may_be_side_by_side:
                patterns.append(group.pattern)
            elif group.stem and not holder.is_a(nn.Sequential):
                patterns += (item.path for item in _forks(group.items) if item in layers)
    if patterns:
        text = f"Counted as depth: {_listed(patterns)}. If these stand side by side, as heads or branches do"
        yield Ambiguity(text, "layers", [f"!{pattern}" for pattern in patterns])


def _forks(items: Sequence[Node]) -> Iterator[Node]:
    """Where a chain of Linears starts again from an earlier input, as with a VAE's `fc21` and `fc22`."""
    linears = [item for item in items if item.is_single and len(item.weights[0].shape or ()) == 2]
    inputs = set()
    for before, after in pairwise(linears):
        if (first := widths_of(before)) and (second := widths_of(after)):
            inputs.add(first[0])
            if second[0] != first[1] and second[0] in inputs:
                yield from (before, after)


def _residual_blocks(layers: Iterable[Node]) -> Iterator[Node]:
    """Blocks with a skip connection, whose single operations were taken for layers since there is no second block."""
    for above in dict.fromkeys(above for node in layers if node.is_single for above in list(node.lineage())[1:3]):
        is_part = above.parent is not None and above is not above.top
        singles = (name for name, child in above.children.items() if child.is_single)
        if is_part and any(words.says(name, _SKIP) for name in singles):
            yield above


def _is_split(node: Node, places: _Places, layers: Collection[Node]) -> bool:
    """A block may be one layer, or one stack of smaller blocks, but not a stack of its single operations."""
    scopes = {places[leaf] for leaf in node.leaves}
    if not scopes.isdisjoint(OUTER_DEPTHS) or len({scope.rpartition("_")[0] for scope in scopes}) > 1:
        return True
    return len(scopes) > 1 and any(inner in layers and len(inner.weights) == 1 for inner in node.walk())


def _as_layers(nodes: Sequence[Node]) -> Iterator[str]:
    """`mid_block1`, `mid_attn` and `mid_block2` go into one stack."""
    for node in nodes:
        word = next((word for word in words.words(node.name)[:1] if word in words.MIDDLE), None)
        others = node.parent.children.values() if node.parent and word else ()
        kin = [other.path for other in others if words.words(other.name)[:1] == (word,)]
        yield f"+{shared_start(kin)}*" if len(kin) > 1 else f"+{node.path}"


def _about_parts(parts: Sequence[Node], outer: _Places, root: Node) -> Iterator[Ambiguity]:
    """Parts with several matrices that are outside the layers only because they don't repeat."""
    loose = [
        part
        for part in parts
        if sum(not leaf.owner.is_a(nn.Embedding) for leaf in part.weights) > 1
        and part.size >= _MINOR_FRACTION * root.size
        and not (part.name.isdigit() or words.says(part.name, words.ENDS))
        and all(leaf in outer for leaf in part.leaves)
    ]
    size = sum(part.size for part in loose)
    if loose and size >= MAJOR_FRACTION * root.size:
        scopes = _listed(outer[leaf] for part in loose for leaf in part.leaves)
        text = (
            f"{size / root.size:.0%} of the parameters, in {_paths_of(loose)}, count as {scopes} only because no "
            "blocks repeat there. To count them as hidden layers"
        )
        yield Ambiguity(text, "layers", [f"+{part.path}" for part in loose])
