"""What stands outside the hidden layers: `embedding`, `final_norm`, `head` or `other`."""

from collections.abc import Mapping, Sequence

from torch import nn

from lit_layerstats.layout import words
from lit_layerstats.layout.blocks import Stack
from lit_layerstats.layout.tree import Leaf, Node

_INPUT = words.EMBEDDING | {"token", "tokens", "tok", "input", "inp", "in", "pre", "shared"}
_OUTPUT = words.HEAD | {"cls", "score", "out", "output", "outputs", "lm", "decoder"}
_FINAL = frozenset({"final", "f", "post", "last", "out", "output", "after"})
_BETWEEN = words.POOLER | {"downsample", "downsampling", "upsample"}


def outer_scopes(
    root: Node, stacks: Sequence[Stack], hidden: Mapping[Leaf, object], *, in_order: bool
) -> dict[Leaf, str]:
    """By class and name, and where those say nothing, by whether it is defined before the layers or after them.

    Unless the names are `in_order`, only the items of a list have a before and an after.
    """
    in_layers = {node for stack in stacks for block in stack.blocks for node in block.nodes}
    trunk = {above for node in in_layers for above in node.lineage()} | {root}
    leaves = _in_running_order(root)
    positions = [i for i, leaf in enumerate(leaves) if leaf in hidden]
    first, last = min(positions, default=0), max(positions, default=len(leaves))
    scopes, unnamed = {}, []
    for position, leaf in enumerate(leaves):
        if leaf in hidden:
            continue
        if any(above in in_layers for above in leaf.owner.lineage()):
            scopes[leaf] = "other"
            continue
        branch = [above for above in leaf.owner.lineage() if above not in trunk]
        place = "before" if position < first else "after" if position > last else "between"
        is_placed = in_order or bool(branch and branch[-1].name.isdigit())
        scopes[leaf] = _scope(leaf, branch, place if is_placed else "between")
        if is_placed and place == "after" and scopes[leaf] == "other" and leaf.is_matrix:
            unnamed.append(leaf)
    if unnamed and "head" not in scopes.values() and not words.says(unnamed[-1].path, _BETWEEN):
        top = [above for above in unnamed[-1].owner.lineage() if above not in trunk]
        scopes.update(dict.fromkeys(top[-1].leaves if top else unnamed[-1:], "head"))
    return scopes


def _in_running_order(node: Node) -> list[Leaf]:
    """Model order, with a list's items by their numbers: safetensors files sort names as text."""
    children = list(node.children.values())
    if all(child.name.isdigit() for child in children):
        children.sort(key=lambda child: int(child.name))
    return [*node.own, *(leaf for child in children for leaf in _in_running_order(child))]


def _scope(leaf: Leaf, branch: list[Node], place: str) -> str:
    """`branch` holds its modules, innermost first, up to the last one that contains no hidden layer."""
    owner = leaf.owner
    name = ".".join([*(node.name for node in branch), leaf.name])
    if words.says(name, words.HEAD):
        return "head"
    if owner.is_a(nn.Embedding, nn.EmbeddingBag):
        return "embedding"
    if "vocab" in words.words(name) and not words.says(name, words.EMBEDDING):
        return "head"
    if words.says(name, _BETWEEN):
        return "other"
    if owner.is_norm and len(branch) == 1:
        if words.says(owner.name, _INPUT) and not words.says(owner.name, _FINAL):
            return "embedding"
        is_numbered = owner.name[-1].isdigit()
        return "embedding" if place == "before" and is_numbered else "final_norm"
    if words.says(name, words.EMBEDDING) and not {"embed", "out"} <= set(words.words(name)):
        return "embedding"
    if branch and words.says(branch[-1].name, _OUTPUT) and not words.says(branch[-1].name, _INPUT):
        return "head"
    if words.says(name, _INPUT - {"in", "pre"}) or (place == "before" and branch and branch[-1].matrices):
        return "embedding"
    return "other"
