"""What each part of a model is: the components, the sublayers, the MoE layers, and what each scope pools."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from lit_layerstats._scopes import MODULE, OUTER_DEPTHS
from lit_layerstats.layout import words
from lit_layerstats.layout.blocks import Block
from lit_layerstats.layout.inventory import Inventory
from lit_layerstats.layout.keys import UniqueNames, legal_name
from lit_layerstats.layout.tree import Leaf, Node
from lit_layerstats.layout.types import Detail, Layout, OutputInfo, Scope, TensorInfo

COMPONENTS = ("attention", "mlp", "norm", "router", "conv", "ssm", "recurrent", "adapter", "other")
_SSM_PARAMETERS = frozenset({"A_log", "dt_bias", "dt_proj", "log_dt"})

_GATE = frozenset({"gate", "wg"})


def component_of(leaf: Leaf, name: str, block: Block) -> str:
    """By the class of its module first, then by the outermost module around it that has a role.

    `name` is its path inside the layer. Without classes, it goes by shapes and names.
    """
    owner = leaf.owner
    if leaf.is_bias:
        return "bias"
    if words.says(name, words.ADAPTER):
        return "adapter"
    name = name.replace(leaf.name, leaf.plain_name)
    leaf = leaf.serves or leaf
    if owner.is_norm:
        return "norm"
    if owner.is_a(nn.RNNBase, nn.RNNCellBase) or leaf.plain_name.startswith(("weight_ih", "weight_hh", "weight_hr")):
        return "recurrent"
    if any(other.name == "recurrent_kernel" for other in owner.own):  # A cell of Keras's.
        return "recurrent"
    chain = _chain(owner, block)
    if words.says(name, words.ROUTER) or any(map(_is_gate_of_experts, chain)):
        return "router"
    role = _outermost_role(chain, block) or words.role_of_name(name)
    if _is_convolution(leaf):
        # A kernel of one is a Linear in all but name.
        is_pointwise = leaf.shape is not None and set(leaf.shape[2:]) == {1}
        return role if is_pointwise and role in ("attention", "mlp") else "conv"
    if role is not None:
        return role
    if not leaf.is_matrix or owner.is_a(nn.Embedding):
        return "other"
    return "attention" if _is_bare_attention(leaf) else "mlp"


def component_in_attention(leaf: Leaf) -> str:
    """For a parameter of an attention module that is in no layer."""
    if leaf.is_bias:
        return "bias"
    if words.says(leaf.path, words.ADAPTER):
        return "adapter"
    return "norm" if leaf.owner.is_norm else "attention"


def sublayers(block: Block, components: dict[Leaf, str]) -> list[tuple[str, Node]]:
    """The modules whose outputs are those of the layer's attention, MLP and so on."""
    found: list[tuple[str, Node]] = []
    for node in _called_parts(block):
        roles = {components.get(leaf) for leaf in node.leaves} - {None, "bias", "norm", "adapter", "router", "other"}
        if len(roles) > 1:
            roles.discard("conv")  # The short convolution inside a Mamba mixer or an MLP.
        role = roles.pop() if len(roles) == 1 else None
        if role is None:
            continue
        # `fc1` and `fc2` are one sublayer, while self-attention and cross-attention are two.
        if found and found[-1][0] == role and (len(node.matrices) < 2 or len(found[-1][1].matrices) < 2):
            found.pop()
        found.append((role, node))
    return found


def parameter_scopes(tensors: Sequence[TensorInfo], outputs: Sequence[OutputInfo]) -> tuple[Scope, ...]:
    by_component: dict[str, list[int]] = {component: [] for component in COMPONENTS}
    by_parent: dict[str, list[int]] = defaultdict(list)
    weights = []
    for row, tensor in enumerate(tensors):
        if tensor.component is not None:
            by_component.setdefault(tensor.component, []).append(row)
        if tensor.component != "bias" or tensor.layer is None:
            by_parent[tensor.parent].append(row)
            if tensor.layer is not None:
                weights.append(row)
    stacks = {name: place for place, name in enumerate(dict.fromkeys(tensor.stack for tensor in tensors))}

    def depth(parent: str) -> tuple[int, int, int]:
        first = tensors[by_parent[parent][0]]
        if first.layer is not None:
            return 0, stacks[first.stack], first.layer
        return OUTER_DEPTHS[parent], 0, 0

    scopes = [Scope("model", "global", tuple(range(len(tensors)))), Scope("global_global", "global", tuple(weights))]
    scopes += [Scope(f"global_{name}", "global", tuple(rows), component=name) for name, rows in by_component.items()]
    for parent in sorted(by_parent, key=depth):
        first = tensors[by_parent[parent][0]]
        scopes.append(Scope(parent, "layer", tuple(by_parent[parent]), first.stack, first.layer))
    scopes += _module_scopes(tensors, [output for output in outputs if output.is_module])
    scopes += [Scope(t.scope, "tensor", (row,), t.stack, t.layer, t.component) for row, t in enumerate(tensors)]
    return tuple(scope for scope in scopes if scope.members)


def output_scopes(outputs: Sequence[OutputInfo]) -> tuple[Scope, ...]:
    layers = tuple(row for row, output in enumerate(outputs) if output.component is None)
    scopes = [Scope("global_global", "global", layers)] if layers else []
    for row, output in enumerate(outputs):
        if output.is_module:
            scopes.append(_of_module(output, (row,)))
        else:
            detail: Detail = "layer" if output.component is None else "tensor"
            scopes.append(Scope(output.scope, detail, (row,), output.stack, output.layer, output.component))
    return tuple(scopes)


@dataclass(frozen=True)
class MoeLayer:
    path: str
    """The module that calls the router and the experts."""
    experts: int
    layer: OutputInfo | None
    scope: str
    """`layer_3/router`, under which each expert has a scope."""

    @property
    def place(self) -> tuple[str | None, int | None]:
        return (None, None) if self.layer is None else (self.layer.stack, self.layer.layer)


def find_moe_layers(layout: Layout, inventory: Inventory) -> list[MoeLayer]:
    """By their structure, and where that says nothing, by their router's name."""
    layers = {output.path: output for output in layout.outputs if output.component is None}
    tensors = [tensor for tensor in layout.tensors if tensor.shape and not words.says(tensor.path, words.ADAPTER)]
    matrices: dict[str, list[TensorInfo]] = defaultdict(list)
    for tensor in tensors:
        if len(tensor.shape or ()) == 2:
            for above in _lineage(tensor.path)[1:5]:
                matrices[above].append(tensor)
    found: dict[str, int] = {}
    for holder, count in _experts(tensors, inventory, layers).items():
        # The router is a matrix beside the experts that has a row or a column for each of them.
        for block in _lineage(holder)[1:3]:
            if _is_called(inventory, block) and any(_is_router(t, holder, block, count) for t in matrices[block]):
                found.setdefault(block, count)
                break
    for tensor in reversed(tensors):
        is_router = tensor.component == "router" and len(tensor.shape or ()) == 2 and min(tensor.shape or ()) > 1
        if not is_router:
            continue
        lineage = _lineage(tensor.path)[1:]
        if found.keys().isdisjoint(lineage):
            block = next(path for path in lineage if not words.says(path, words.ROUTER | _GATE))
            found[block] = getattr(inventory.bare_modules.get(lineage[0]), "out_features", min(tensor.shape or ()))
    unique = UniqueNames()
    moe_layers = []
    for path in filter(found.__contains__, inventory.bare_modules):
        layer = next((layers[above] for above in _lineage(path) if above in layers), None)
        name = f"{layer.scope}/router" if layer else f"{MODULE}{legal_name(path or 'model')}/router"
        moe_layers.append(MoeLayer(path, found[path], layer, unique.claim(name)))
    return moe_layers


def _chain(owner: Node, block: Block) -> list[Node]:
    """The modules from the layer's own down to `owner`."""
    chain = []
    for node in owner.lineage():
        chain.append(node)
        if node in block.nodes:
            break
    return chain[::-1]


def _outermost_role(chain: list[Node], block: Block) -> str | None:
    # A layer's own name and class describe the whole of it, as `MambaBlock` does.
    inner = chain[1:] if len(block.nodes) == 1 else chain
    return next(filter(None, map(_role, inner)), None) or _role_by_content(chain[0], bare=True)


def _role(node: Node) -> str | None:
    name = node.parent.name if node.name.isdigit() and node.parent else node.name
    role = words.role_of_name(name)
    if role is None and node.kind is not None and (node.children or len(node.matrices) > 1):
        role = words.role_of_class(node.kind.__name__)
    if node.is_norm or {"attention", "mlp"} <= {words.role_of_name(child) for child in node.children}:
        return None
    return role or _role_by_content(node, bare=False)


def _role_by_content(node: Node, *, bare: bool) -> str | None:
    """For a module called `mixer`, say. A `bare` layer may hold an MLP beside its `q`, `k` and `v`."""
    names = [*(leaf.plain_name for leaf in node.own), *node.children]
    if not _SSM_PARAMETERS.isdisjoint(names):
        return "ssm"
    if "in_proj_weight" in names or (not bare and any(words.says(name, words.QKV) for name in names)):
        return "attention"
    return None


def _is_gate_of_experts(node: Node) -> bool:
    if _GATE.isdisjoint(words.words(node.name)[-1:]) or node.parent is None:
        return False
    siblings = [*node.parent.children, *(leaf.name for leaf in node.parent.own)]
    stacked = any(len(leaf.shape or ()) == 3 for leaf in node.parent.own)
    return stacked or any(map(words.is_expert, siblings))


def _is_convolution(leaf: Leaf) -> bool:
    if leaf.owner.kind is not None:
        is_of_keras = leaf.plain_name.endswith("kernel") and words.says(leaf.owner.kind.__name__, words.ROLES["conv"])
        return is_of_keras or leaf.owner.is_a(nn.modules.conv._ConvNd)
    fewest_dimensions = 4 if words.is_in_moe_layer(leaf.path) else 3  # Stacked experts have three.
    return "weight" in words.words(leaf.plain_name) and len(leaf.shape or ()) >= fewest_dimensions


def _is_bare_attention(leaf: Leaf) -> bool:
    """`q`, `k`, `v` and the projection after them, where they stand directly in the layer."""
    owner = leaf.owner.operation
    if words.says(f"{owner.name}.{leaf.plain_name}", words.QKV):
        return True
    if owner.name == "0" and owner.parent is not None and len(owner.parent.weights) == 1:
        owner = owner.parent  # `to_out` holds the projection and its dropout.
    if owner.parent is None or not set(words.words(owner.name)) - {"to"} <= words.PROJECTION or owner.name.isdigit():
        return False
    operations = [child for child in owner.parent.children.values() if child.matrices]
    position = operations.index(owner)
    return position > 0 and words.says(operations[position - 1].name, words.QKV)


def _called_parts(block: Block) -> Iterator[Node]:
    def called(node: Node) -> Iterator[Node]:
        if node.is_callable:
            yield node
        else:
            for child in node.children.values():
                yield from called(child)

    if sum(bool(node.matrices) for node in block.nodes) > 1:
        parts = list(block.nodes)
    else:
        whole = [node for node in block.nodes if not node.is_single and not node.is_a(nn.MultiheadAttention)]
        parts = [child for node in whole for child in node.children.values()]
    for part in parts:
        yield from called(part)


def _module_scopes(tensors: Sequence[TensorInfo], modules: Sequence[OutputInfo]) -> list[Scope]:
    """A module holds all its parameters: biases too, and a tied one under any of its names."""
    if not modules:
        return []
    inside: dict[str, dict[int, None]] = {module.path: {} for module in modules}
    for row, tensor in enumerate(tensors):
        for path in (tensor.path, *tensor.aliases):
            for module_path in inside.keys() & _lineage(path)[1:]:
                inside[module_path][row] = None
    return [_of_module(module, tuple(inside[module.path])) for module in modules]


def _of_module(module: OutputInfo, members: tuple[int, ...]) -> Scope:
    return Scope(module.scope, "global" if module.is_named else "layer", members)


def _lineage(path: str) -> list[str]:
    """The path, then those of the modules around it up to the model's."""
    parts = path.split(".") if path else []
    return [".".join(parts[:end]) for end in range(len(parts), -1, -1)]


def _is_called(inventory: Inventory, path: str) -> bool:
    return path in inventory.bare_modules and type(inventory.bare_modules[path]).forward is not nn.Module.forward


def _experts(tensors: list[TensorInfo], inventory: Inventory, layers: dict[str, OutputInfo]) -> dict[str, int]:
    """What may hold experts, and how many: a 3-D parameter, or a list of like items that aren't hidden layers."""
    found = {}
    items: dict[str, dict[str, list[object]]] = defaultdict(lambda: defaultdict(list))
    for tensor in tensors:
        shape = tensor.shape or ()
        lineage = _lineage(tensor.path)
        is_kernel = hasattr(inventory.bare_modules.get(lineage[1]), "kernel_size")
        if len(shape) == 3 and min(shape) > 1 and not is_kernel and tensor.component != "attention":
            found[tensor.path] = shape[0]
        for item, holder in pairwise(lineage):
            is_list = isinstance(inventory.bare_modules.get(holder), nn.ModuleList | nn.ModuleDict | nn.ParameterList)
            if is_list and (item not in layers or words.says(holder.rpartition(".")[2], words.EXPERTS_OR_HEADS)):
                items[holder][item].append(shape)
    alike = {holder: len(own) for holder, own in items.items() if len({tuple(shapes) for shapes in own.values()}) == 1}
    return found | {holder: count for holder, count in alike.items() if count > 1}


def _is_router(tensor: TensorInfo, holder: str, block: str, count: int) -> bool:
    owner = _lineage(holder)[1]
    is_beside = holder not in _lineage(tensor.path) and (owner == block or owner not in _lineage(tensor.path))
    is_other = tensor.is_bias or tensor.component in ("attention", "ssm") or tensor.parent == "embedding"
    return is_beside and not is_other and count in (tensor.shape or ())
