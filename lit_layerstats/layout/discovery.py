"""From a model, or from parameter names and shapes alone, to a layout."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from lit_layerstats._scopes import ATTENTION
from lit_layerstats.layout.ambiguities import find_ambiguities
from lit_layerstats.layout.arrangement import Arrangement, arrange
from lit_layerstats.layout.blocks import Stack, matching_nodes, stacks_from_components, stacks_from_layers
from lit_layerstats.layout.components import (
    component_in_attention,
    component_of,
    output_scopes,
    parameter_scopes,
    sublayers,
)
from lit_layerstats.layout.inventory import Inventory
from lit_layerstats.layout.keys import UniqueNames, legal_name, shared_length
from lit_layerstats.layout.outer import choose_modules, module_outputs, outer_scopes
from lit_layerstats.layout.patterns import Overrides, find_matches
from lit_layerstats.layout.tree import Leaf, Node, build_tree
from lit_layerstats.layout.types import Layout, OutputInfo, TensorInfo
from lit_layerstats.layout.words import Shape

_ROLE_SUFFIX = re.compile(r"\.(weight|bias)$")


def discover(inventory: Inventory, overrides: Overrides) -> Layout:
    shapes = _without_excluded(inventory.shapes(), overrides)
    first_paths: dict[int, str] = {}
    # A module that is listed twice is one layer. Two modules that only share weights are two.
    once = {}
    for path, shape in shapes.items():
        module = path.rpartition(".")[0]
        if first_paths.setdefault(id(inventory.bare_modules[module]), module) == module:
            once[path] = shape
    identities = {path: id(inventory.parameters[path]) for path in shapes}
    kinds = {path: type(module) for path, module in inventory.bare_modules.items()}
    return _lay_out(once, identities, kinds, overrides)


def discover_from_shapes(
    shapes: Mapping[str, Shape], overrides: Overrides, aliases: Mapping[str, str] | None = None
) -> Layout:
    """`aliases` maps each further name of a tied tensor to its first."""
    kept = _without_excluded(shapes, overrides)
    return _lay_out(kept, {path: (aliases or {}).get(path, path) for path in kept}, {}, overrides)


def _without_excluded(shapes: Mapping[str, Shape], overrides: Overrides) -> dict[str, Shape]:
    matches = (find_matches("exclude", pattern, shapes, with_contents=True) for pattern in overrides.exclude)
    excluded = {match.string for found in matches for match in found}
    return {path: shape for path, shape in shapes.items() if path not in excluded}


def _lay_out(
    shapes: Mapping[str, Shape], identities: Mapping[str, Hashable], kinds: Mapping[str, type], overrides: Overrides
) -> Layout:
    root = build_tree(shapes, kinds)
    found, components = _arranged(root, overrides)
    outer = outer_scopes(root, found, components, in_order=bool(kinds) or list(shapes) != sorted(shapes))
    places = {
        leaf: (stack.name, block.index, name if overrides.components else _ROLE_SUFFIX.sub("", name))
        for stack in found.stacks
        for block in stack.blocks
        for leaf, name in block.members
    }

    paths: dict[Hashable, list[str]] = defaultdict(list)
    for path, identity in identities.items():
        paths[identity].append(path)
    leaves = {leaf.path: leaf for leaf in root.leaves}
    chosen = {_preferred([leaves[path] for path in tied if path in leaves], outer): tied for tied in paths.values()}
    outer_names = _outer_names({leaf: outer[leaf] for leaf in chosen if leaf in outer})

    unique = UniqueNames()
    tensors = []
    for leaf, tied in chosen.items():
        stack = layer = component = None
        if leaf in places:
            stack, layer, name = places[leaf]
            parent = f"{stack}_{layer}"
            component = legal_name(components[leaf])
            scope = f"{parent}/{component}/{legal_name(name)}"
        else:
            parent = outer[leaf]
            scope = f"{parent}/{legal_name(outer_names[leaf])}"
            if parent == ATTENTION:
                component = component_in_attention(leaf)
        aliases = tuple(path for path in tied if path != leaf.path)
        tensors.append(TensorInfo(leaf.path, leaf.shape, scope, parent, stack, layer, component, leaf.is_bias, aliases))
    # A file may be sorted by name, where a module has its weight before its bias.
    for row in sorted(range(len(tensors)), key=lambda row: not kinds and tensors[row].is_bias):
        tensors[row] = replace(tensors[row], scope=unique.claim(tensors[row].scope))
    if tensors and not (overrides.marked("") or overrides.components):
        ambiguities = find_ambiguities(root, found, outer, matching_nodes(root, overrides.marked("+")))
        tensors[0] = replace(tensors[0], doubts=tuple(each.worded(overrides) for each in ambiguities))
    outputs = _outputs(found.stacks, components)
    parts = choose_modules(root, found, components, chosen) if overrides.modules is None else []
    layers = [output for output in outputs if output.component is None]
    outputs += tuple(module_outputs(overrides.modules, kinds, parts, layers))
    return Layout(tuple(tensors), parameter_scopes(tensors, outputs), outputs, output_scopes(outputs))


def _arranged(root: Node, overrides: Overrides) -> tuple[Arrangement, dict[Leaf, str]]:
    """With the component of each hidden layer's parameter."""
    if overrides.components:
        is_indexed = not overrides.layers and all("{}" in pattern for *_, pattern in overrides.components)
        given = None if is_indexed else _from_layers(root, overrides).stacks
        stacks, components = stacks_from_components(root, overrides.components, given)
        return Arrangement(stacks), components
    found = _from_layers(root, overrides)
    blocks = (block for stack in found.stacks for block in stack.blocks)
    return found, {leaf: component_of(leaf, name, block) for block in blocks for leaf, name in block.members}


def _from_layers(root: Node, overrides: Overrides) -> Arrangement:
    plain, added, refused = map(overrides.marked, ("", "+", "!"))
    return Arrangement(stacks_from_layers(root, plain + added, refused)) if plain else arrange(root, added, refused)


def _preferred(tied: list[Leaf], outer: Mapping[Leaf, str]) -> Leaf:
    """A tied head counts as the embedding, and a layer's tensor as the layer's, whichever is defined first."""
    return min(tied, key=lambda leaf: {"embedding": 0, None: 1}.get(outer.get(leaf), 2))


def _outer_names(scopes: Mapping[Leaf, str]) -> dict[Leaf, str]:
    """Each path, less the modules that its whole scope lies in."""
    parts = {leaf: _ROLE_SUFFIX.sub("", leaf.path).split(".") for leaf in scopes}
    shared = {
        scope: shared_length([parts[leaf][:-1] for leaf in scopes if scopes[leaf] == scope])
        for scope in set(scopes.values())
    }
    return {leaf: ".".join(parts[leaf][shared[scope] :]) for leaf, scope in scopes.items()}


def _outputs(stacks: Sequence[Stack], components: dict[Leaf, str]) -> tuple[OutputInfo, ...]:
    unique = UniqueNames()
    outputs = []
    for stack in stacks:
        name = stack.name
        for block in stack.blocks:
            if block.output is None:
                continue
            layer = f"{name}_{block.index}"
            outputs.append(OutputInfo(block.output.path, layer, name, block.index))
            for role, node in sublayers(block, components):
                component = legal_name(role)
                scope = unique.claim(f"{layer}/{component}")
                outputs.append(OutputInfo(node.path, scope, name, block.index, component))
    return tuple(outputs)
