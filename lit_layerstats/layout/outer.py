"""What stands outside the hidden layers: the outer scopes, networks in their own right, and modules' own scopes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set

from torch import nn

from lit_layerstats._scopes import ATTENTION, MODULE
from lit_layerstats.layout import words
from lit_layerstats.layout.arrangement import Arrangement
from lit_layerstats.layout.blocks import Stack
from lit_layerstats.layout.keys import UniqueNames, legal_name, shared_length
from lit_layerstats.layout.patterns import find_matches
from lit_layerstats.layout.stacks import MOST_BRANCHES
from lit_layerstats.layout.tree import Leaf, Node, widths_of_matrix
from lit_layerstats.layout.types import OutputInfo

_ROLES = words.NETWORK | words.OPPONENT | words.TEACHER
_SOURCE = frozenset({"source", "src"})

_INPUT = words.EMBEDDING | {"token", "tokens", "tok", "input", "inp", "in", "pre", "shared"}
_OUTPUT = words.HEAD | {"cls", "score", "out", "output", "outputs", "lm", "decoder"}
_FINAL = frozenset({"final", "f", "post", "last", "out", "output", "after"})
_BETWEEN = words.POOLER | {"downsample", "downsampling", "upsample"}


def outer_scopes(root: Node, found: Arrangement, hidden: Mapping[Leaf, object], *, in_order: bool) -> dict[Leaf, str]:
    """Branches mark a before and an after as layers do, and then each is a small model of its own."""
    layers = {node for stack in found.stacks for node in stack.nodes}
    in_branches = {leaf for branch in found.branches for leaf in branch.leaves}
    scopes = _around(root, layers | {*found.branches}, {*hidden, *in_branches}, in_order)
    order = {leaf: place for place, leaf in enumerate(_in_running_order(root))} if in_branches else {}
    shared = [order[leaf] for leaf in hidden if leaf in order and leaf not in in_branches]
    first = min(shared, default=len(order))
    last = max(shared, default=len(order))
    has_head = "head" in scopes.values()
    for branch in found.branches:
        start = order[branch.leaves[0]]
        if inner := {node for node in branch.walk() if node in layers}:
            for leaf, scope in _around(branch, inner, hidden.keys(), in_order).items():
                scopes[leaf] = "other" if scope == "embedding" and start > first else scope
        else:
            is_head = words.says(branch.path, words.HEAD) or (in_order and start > last and not has_head)
            scopes |= dict.fromkeys(branch.leaves, "head" if is_head else "other")
    return scopes | {leaf: ATTENTION for node in found.attention for leaf in node.leaves if leaf not in hidden}


def find_networks(root: Node, stacks: Sequence[Stack]) -> list[Node]:
    """Those of a GAN, of an actor and its critics, or of a student and its teacher. Their names tell them."""
    found: dict[Node, None] = {}
    for holder in _outside_layers(root, stacks):
        parts = [part for part in holder.children.values() if part.weights and not part.is_a(nn.Embedding)]
        if words.name_queries_and_keys(holder.children) or words.says(holder.name, words.ONE_EACH):
            continue
        roles = {part: role for part in parts if (role := _role(part))}
        # `generator_predictions` and `generator_lm_head` are parts of one network.
        own = set(roles) if len(set(roles.values())) > 1 else set()
        own.update(*copies_among(parts))
        # A teacher or a discriminator is there for the sake of another network, whatever that is called.
        whole = [part for part in parts if len(part.weights) > 1 and not words.says(part.name, words.ENDS)]
        if any(words.says(part.name, words.TEACHER | words.OPPONENT) for part in whole):
            own.update(whole)
        if len(own) > 1:
            found |= dict.fromkeys(part for part in parts if part in own)
    return list(found)


def copies_among(parts: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Each target network or moving average, with a network that has the same shapes."""
    alike = defaultdict(list)
    for part in parts:
        if len(part.weights) > 1:
            alike[tuple(leaf.shape for leaf in part.weights)].append(part)
    for group in alike.values():
        if any(words.says(part.name, _SOURCE) for part in group):  # Then the target is a language or a domain.
            continue
        copies = [part for part in group if words.says(part.name, words.COPY)]
        if original := next((part for part in group if not words.says(part.name, words.COPY)), None):
            yield from ((copy, original) for copy in copies)


def find_middles(root: Node, stacks: Sequence[Stack]) -> list[Node]:
    """The blocks between a way down and a way up, or at the end of one of them, as in a diffusion model's VAE."""
    trunk = {above for stack in stacks for node in stack.nodes for above in node.lineage()}
    found = []
    for holder in _outside_layers(root, stacks):
        parts = list(holder.children.values())
        ways = [i for i, part in enumerate(parts) if part in trunk and words.says(part.name, words.DOWN | words.UP)]
        if not ways:
            continue
        blocks = [(i, part) for i, part in enumerate(parts) if len(part.weights) > 1]
        middles = [part for _, part in blocks if words.says(part.name, words.MIDDLE)]
        last_down = max((i for i in ways if words.says(parts[i].name, words.DOWN)), default=len(parts))
        first_up = min((i for i in ways if words.says(parts[i].name, words.UP)), default=0)
        is_unet = all(_is_convolutional(parts[i]) for i in ways)
        between = [part for i, part in blocks if is_unet and last_down < i < first_up and _is_convolutional(part)]
        found += middles or between
    return found


def choose_modules(root: Node, found: Arrangement, hidden: Mapping[Leaf, str], once: Collection[Leaf]) -> list[str]:
    """What the layers don't show whole: networks, branches, a U-Net's middle, or else all top-level parts.

    `hidden` has the component of each hidden layer's parameter, and `once` has each tied parameter once.
    """
    layers = {node for stack in found.stacks for node in stack.nodes}
    counts = Counter(branch.parent for branch in found.branches)
    attention = set(found.attention)
    branches = [b for b in found.branches if counts[b.parent] <= MOST_BRANCHES and attention.isdisjoint(b.lineage())]
    chosen = [*find_networks(root, found.stacks), *find_middles(root, found.stacks), *branches]
    parts = list(root.top.children.values())
    in_layers = sum(leaf.size for leaf in once if leaf in hidden)
    if 2 * in_layers < sum(leaf.size for leaf in once) or _has_several_networks(parts, found.stacks, hidden):
        # A numbered item that is a hidden layer has no better name than the one that it has.
        chosen += (part for part in parts if not (part.name.isdigit() and part in layers))
    return [node.path for node in chosen]


def module_outputs(
    patterns: Sequence[str] | None, paths: Collection[str], chosen: Sequence[str], layers: Sequence[OutputInfo]
) -> list[OutputInfo]:
    """`paths` are all the model's modules, in order, and `chosen` those to take where `patterns` is None."""
    if patterns is None:
        wanted = set(chosen)
    else:
        wanted = {match.string for pattern in patterns for match in find_matches("modules", pattern, paths)} - {""}
    if not wanted:
        return []
    stacks = {layer.path: layer.stack for layer in layers}
    ends = {layer.stack: layer.path.split(".") for layer in layers}
    unique = UniqueNames()
    outputs = []
    stack = layers[0].stack if layers else ""
    for path in paths:
        stack = stacks.get(path, stack)
        if path in wanted:
            # It shares the mask of the nearest layers in the tree of modules, or else of the last ones before it.
            nearness = {name: shared_length([end, path.split(".")]) for name, end in ends.items()}
            nearest = max(nearness, key=lambda name: (nearness[name], name == stack), default="")
            scope = MODULE + unique.claim(legal_name(path))
            outputs.append(OutputInfo(path, scope, nearest, 0, "module", patterns is not None))
    return outputs


def _outside_layers(root: Node, stacks: Sequence[Stack]) -> Iterator[Node]:
    """The modules that are neither hidden layers nor inside one."""
    layers = {node for stack in stacks for node in stack.nodes}
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node not in layers:
            yield node
            waiting += reversed(node.children.values())


def _role(part: Node) -> str | None:
    if len(part.weights) > 1 and (lettered := re.fullmatch(r"(?:net_?)?([GD])(?:_.*)?", part.name)):
        return lettered[1]
    if part.is_single and part.name[-1].isdigit():  # A layer of a network that has no module of its own.
        return None
    roles = (word for word in words.words(part.name) if word in _ROLES)
    return None if words.says(part.name, words.EMBEDDING | {"head", "heads"}) else next(roles, None)


def _is_convolutional(part: Node) -> bool:
    kernels = sum(len(leaf.shape or ()) > 2 for leaf in part.weights)
    return 3 * kernels > len(part.weights) and not words.says(part.name, words.ENDS)


def _around(root: Node, in_layers: Set[Node], hidden: Collection[Leaf], in_order: bool) -> dict[Leaf, str]:
    """By class and name, and where those say nothing, by whether it is defined before the layers or after them.

    Unless the names are `in_order`, only the items of a list have a before and an after.
    """
    trunk = {above for node in in_layers for above in node.lineage()} | {root}
    leaves = _in_running_order(root)
    # A list of norms that belong to the layers may be defined anywhere.
    positions = [
        i for i, leaf in enumerate(leaves) if leaf in hidden and not in_layers.isdisjoint(leaf.owner.lineage())
    ]
    first = min(positions, default=0)
    last = max(positions, default=len(leaves))
    scopes = {}
    unnamed = []
    for position, leaf in enumerate(leaves):
        if leaf in hidden:
            continue
        if any(above in in_layers for above in leaf.owner.lineage()):
            scopes[leaf] = "other"
            continue
        branch = [above for above in leaf.owner.operation.lineage() if above not in trunk]
        place = "between"
        if position < first:
            place = "before"
        elif position > last:
            place = "after"
        is_placed = in_order or bool(branch and branch[-1].name.isdigit())
        scopes[leaf] = _scope(leaf, branch, place if is_placed else "between")
        if is_placed and place == "after" and scopes[leaf] == "other" and leaf.is_matrix:
            unnamed.append(leaf)
    if unnamed and "head" not in scopes.values() and not words.says(unnamed[-1].path, _BETWEEN):
        top = [above for above in unnamed[-1].owner.lineage() if above not in trunk]
        scopes.update(dict.fromkeys(top[-1].leaves if top else unnamed[-1:], "head"))
    heads = [leaf for leaf in leaves[last:] if scopes.get(leaf) == "head" and leaf.is_matrix]
    for leaf in unnamed:
        if any(_is_another_head(leaf, head, leaves) for head in heads):
            scopes.update(dict.fromkeys(leaf.owner.operation.leaves, "head"))
    return scopes


def _is_another_head(leaf: Leaf, head: Leaf, leaves: Sequence[Leaf]) -> bool:
    """A Linear beside the head that reads the trunk as the head does, and feeds nothing: a policy beside a value."""
    linear = leaf.owner.operation
    holder = linear.parent
    if holder is None or holder is not head.owner.operation.parent or holder.is_a(nn.Sequential):
        return False
    own = widths_of_matrix(leaf)
    of_head = widths_of_matrix(head)
    if own is None or of_head is None or len(leaf.shape or ()) != 2 or words.says(linear.name, _BETWEEN):
        return False
    taken, given = own
    wanted = of_head[0]
    place = leaves.index(leaf)
    earlier = filter(None, (widths_of_matrix(other) for other in leaves[:place] if other.is_matrix))
    later = filter(None, (widths_of_matrix(other) for other in leaves[place + 1 :] if other.is_matrix))
    read_the_trunk = taken == wanted or {taken, wanted} <= {width for _, width in earlier}
    # A gate or a maxout between the two would divide the width.
    may_feed = any(width and given % width == 0 for width in (wanted, *(width for width, _ in later)))
    beside = (part.weights[0] for part in holder.children.values() if part.is_single and part.weights)
    alike = filter(None, (widths_of_matrix(other) for other in beside if other is not head))
    are_joined = sum(width for read, width in alike if read == taken) == wanted
    return read_the_trunk and not (may_feed or are_joined)


def _in_running_order(node: Node) -> list[Leaf]:
    """Model order, with a list's items by their numbers: safetensors files sort names as text."""
    children = list(node.children.values())
    if all(child.name.isdigit() for child in children):
        children.sort(key=lambda child: int(child.name))
    return [*node.own, *(leaf for child in children for leaf in _in_running_order(child))]


def _scope(leaf: Leaf, branch: list[Node], place: str) -> str:
    """`branch` holds its modules, innermost first, up to the last one that contains no hidden layer."""
    owner = leaf.owner
    name = ".".join([*(node.name for node in branch), leaf.plain_name])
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


def _has_several_networks(parts: Sequence[Node], stacks: Sequence[Stack], hidden: Mapping[Leaf, str]) -> bool:
    paths = [stack.path.split(".") for stack in stacks]
    holders = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}
    networks = []
    for part in parts:
        outside = [leaf for leaf in part.weights if leaf not in hidden and not leaf.owner.is_a(nn.Embedding)]
        if part.path in holders or (len(outside) > 1 and not words.says(part.name, words.ENDS)):
            networks.append(part)
    # A transformer's encoder and decoder are one network, but not those of a convolutional VAE with some attention.
    is_pair = [words.words(part.name)[-1:] for part in networks] == [("encoder",), ("decoder",)]
    counts = Counter(hidden.values())
    return len(networks) > 1 and not (is_pair and counts["attention"] > counts["conv"])
