"""Weights that were tied, or that the model says are tied, and that are two tensors now."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lit_layerstats._scopes import is_within
from lit_layerstats.capture.modules import own_children
from lit_layerstats.checks.base import BuiltInCheck, Detection
from lit_layerstats.checks.elements import element_table, is_readable
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.layout import Inventory, words
from lit_layerstats.layout.inventory import ties_of, without_wrappers
from lit_layerstats.stats.base import Merge, Merged, Plan, Source
from lit_layerstats.summary.deferred import apply
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.training import Training

Pair = tuple[str, str]
"""The paths of two parameters."""

_FLAGS = ("tie_word_embeddings", "tie_weights", "weight_tying")
_HOLDERS_OF_FLAGS = ("config", "cfg", "hparams", "_hparams", "args")
_MOST_PAIRS = 256
_ELEMENTS = 64
# Two copies of one frozen weight differ by no more than a cast to bfloat16.
_ROUNDING = 2**-6


class Break(IntEnum):
    """How a tie is broken. The greatest is the one that is reported."""

    NONE = 0
    FROZEN_COPIES = 1
    """Both are frozen, which is as good as a tie if their values are equal."""
    ONE_IS_CHOSEN = 2
    """Only one is trained, or PEFT has been told to train a copy."""
    IN_MID_RUN = 3
    BOTH_TRAIN = 4


class Basis(IntEnum):
    """Why two parameters should be one."""

    SEEN = 0
    NAMED = 1
    """The model says which they are."""
    LIKELY = 2
    """The model says that it has a tie, and these two fit."""


@dataclass(frozen=True)
class BrokenTie:
    kind: Break
    rows: tuple[int, int]
    count: int
    """How many ties are broken in this way."""
    basis: Basis
    have_equal_values: bool
    """Known only of frozen copies."""


class _Broken(NamedTuple):
    kind: Break
    rows: tuple[int, int]
    basis: Basis


@dataclass
class _History:
    """What a run has shown of its ties."""

    earlier: list[Pair]
    """Those from before the first step, and those that the checkpoint had."""
    held: set[Pair] = field(default_factory=set)
    """Those that training has had."""
    released: set[Pair] = field(default_factory=set)
    """Those of `held` that were given up."""


def _ties_in(inventory: Inventory) -> list[Pair]:
    return _bounded(ties_of(inventory.bare_modules[""]), inventory)


def _bounded(ties: Iterable[Pair], inventory: Inventory) -> list[Pair]:
    """A module that is used twice gives a pair for each of its parameters, so those come last."""
    pairs = [(without_wrappers(first), without_wrappers(second)) for first, second in ties]
    pairs.sort(key=lambda pair: _owner(inventory, pair[0]) is _owner(inventory, pair[1]))
    return pairs[:_MOST_PAIRS]


def _owner(inventory: Inventory, path: str) -> nn.Module | None:
    return inventory.bare_modules.get(path.rpartition(".")[0])


class Ties(Source):
    """Collects whether the parameters that should be one still are. It looks at identities, which the host knows."""

    name = "ties"
    is_public = False

    def __init__(self, plan: Plan, view: ModelView) -> None:
        super().__init__(plan, view)
        # Whether there is any tie, the kind of break, its two rows, its count, and its basis.
        self._broken = self.declare(Merge.MAX, 6)
        self._gap = self.declare(Merge.MAX, 1)
        self._pairs: dict[Pair, Basis] | None = None
        """All that should be tied."""
        if self.name not in plan.lasting:
            plan.lasting[self.name] = _History(_ties_in(view.inventory))

    @property
    def _history(self) -> _History:
        history: _History = self.plan.lasting[self.name]
        return history

    def start_run(self, training: Training, kept: dict[str, Any], *, is_resumed: bool) -> None:
        stored = kept.get(self.name, {}) if is_resumed else {}
        history = self._history
        history.earlier += map(_as_pair, stored.get("tied", ()))
        history.released.update(map(_as_pair, stored.get("released", ())))
        self._pairs = None

    def before_checkpoint(self, training: Training, kept: dict[str, Any], step: int) -> None:
        history = self._history
        if history.held or history.released:
            # A tie may have been given up since the last diagnostic step.
            tied = {pair for pair in history.held if _are_one(training.view.inventory, pair)}
            released = (history.held | history.released) - tied
            kept[self.name] = {"tied": sorted(map(list, tied)), "released": sorted(map(list, released))}

    def end_step(self) -> None:
        view = self.step.training.view
        if self._pairs is None:
            self._pairs = self._find_pairs(view)
        if not self._pairs:
            return
        found = [self._look_at(pair, view, basis) for pair, basis in self._pairs.items()]
        known = [each for each in found if each is not None]
        if not known:
            return
        worst = max(known, key=lambda each: each.kind)
        count = len({frozenset(each.rows) for each in known if each.kind is worst.kind})
        self._broken.value = np.array([1, worst.kind, *worst.rows, count, worst.basis], np.float64)
        if worst.kind is Break.FROZEN_COPIES:
            table = element_table([view.parameters[row] for row in worst.rows], _ELEMENTS, self.plan.device)
            self._gap.value = apply(_relative_gap, table)

    def _find_pairs(self, view: ModelView) -> dict[Pair, Basis]:
        history = self._history
        parents = {path: module for path, module in view.inventory.bare_modules.items() if own_children(module)}
        flags = {path: _flag_of(module) for path, module in parents.items()}
        denying = [path for path, flag in flags.items() if flag is False]
        earlier = [*history.earlier, *_bounded(self.step.loop.ties, view.inventory)]
        earlier = [pair for pair in earlier if not any(_is_inside(pair, path) for path in denying)]
        pairs = dict.fromkeys([*earlier, *sorted(history.held), *_ties_in(view.inventory)], Basis.SEEN)
        for path, module in parents.items():
            flag = flags[path]
            named = list(_named_ties(path, module, view, flag=flag))
            pairs.update((pair, Basis.NAMED) for pair in named if not _is_withdrawn(pair, parents))
            if not named and _claims_a_tie(module, flag=flag):
                pairs.update((pair, Basis.LIKELY) for pair in _likely_ends(path, view) if pair not in pairs)
        return pairs

    def _look_at(self, pair: Pair, view: ModelView, basis: Basis) -> _Broken | None:
        """None where one of the two isn't here to be seen, or is quantized, which takes a tensor of its own."""
        history = self._history
        paths = [_present_path(view.inventory, path) for path in pair]
        rows = [view.rows.get(id(view.inventory.parameters.get(path)), -1) for path in paths]
        if any(row < 0 or row in view.encodings or view.parameters[row].is_meta for row in rows):
            return None
        both = [view.parameters[row] for row in rows]
        if rows[0] == rows[1]:
            history.held.add(pair)
            history.released.discard(pair)
            kind = Break.NONE
        elif not (history.held | history.released).isdisjoint([pair, pair[::-1]]):
            history.released.add(pair)
            kind = Break.IN_MID_RUN
        elif not any(each.requires_grad for each in both):
            is_comparable = all(is_readable(each) and view.sharding.is_plain(each) for each in both)
            if not is_comparable or both[0].shape != both[1].shape:
                return None
            kind = Break.FROZEN_COPIES
        elif all(each.requires_grad for each in both) and not any(".modules_to_save." in path for path in paths):
            kind = Break.BOTH_TRAIN
        else:
            kind = Break.ONE_IS_CHOSEN
        return _Broken(kind, (min(rows), max(rows)), basis)

    def result(self, merged: Merged) -> BrokenTie | None:
        if merged[self._broken][0] < 1:
            return None
        _, kind, first, second, count, basis = map(int, merged[self._broken])
        return BrokenTie(
            kind=Break(kind),
            rows=(first, second),
            count=count,
            basis=Basis(basis),
            have_equal_values=bool(merged[self._gap][0] <= _ROUNDING),
        )


def _as_pair(paths: Any) -> Pair:
    first, second = paths
    return first, second


def _is_inside(pair: Pair, module: str) -> bool:
    return all(is_within(path, module) for path in pair)


def _are_one(inventory: Inventory, pair: Pair) -> bool:
    first, second = (inventory.parameters.get(_present_path(inventory, path)) for path in pair)
    return first is second


def _relative_gap(table: Tensor) -> Tensor:
    return ((table[0] - table[1]).abs().amax() / table.abs().amax().clamp(min=1e-30)).double().view(1)


def _present_path(inventory: Inventory, path: str) -> str:
    """Where the parameter is that the model uses, once PEFT has wrapped its module."""
    if path in inventory.parameters:
        return path
    owner, _, name = path.rpartition(".")
    copies = inventory.bare_modules.get(f"{owner}.modules_to_save")
    if copies is not None and own_children(copies):
        return f"{owner}.modules_to_save.{next(iter(own_children(copies)))}.{name}"
    return f"{owner}.base_layer.{name}"


def _own(holder: object, name: str) -> Any:
    """An attribute that the object itself has. `getattr` would run properties, and ask what a wrapper wraps."""
    value = getattr(holder, "__dict__", {}).get(name, getattr(type(holder), name, None))
    return None if isinstance(value, property) else value


def _is_of_transformers(value: object) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(value).__mro__)


def _flag_of(module: nn.Module) -> bool | None:
    """Whether the module or its settings say that its embedding and its head are tied; None if they say nothing."""
    values = [_own(module, name) for name in _FLAGS]
    for settings in (_own(module, name) for name in _HOLDERS_OF_FLAGS):
        if isinstance(settings, Mapping):
            values += [settings[name] for name in _FLAGS if name in settings]
        elif settings is not None:
            values += [_own(settings, name) for name in _FLAGS]
    return next((value for value in values if isinstance(value, bool)), None)


def _named_ties(path: str, module: nn.Module, view: ModelView, *, flag: bool | None) -> Iterator[Pair]:
    """The ties that one module says it has, and of which it names both sides."""
    stem = f"{path}." if path else ""
    keys = _own(module, "_tied_weights_keys")
    expand = _own(module, "get_expanded_tied_weights_keys")
    if expand is not None:  # transformers 5 knows best.
        with suppress(ValueError, AttributeError):  # Its patterns may no longer fit a model that has been changed.
            yield from ((stem + source, stem + target) for target, source in expand(module).items())
    elif isinstance(keys, Mapping) and flag is not False:
        yield from ((f"{stem}{source}", f"{stem}{target}") for target, source in keys.items())
    elif flag or (keys and flag is None):
        yield from _named_ends(module, view)


def _claims_a_tie(module: nn.Module, *, flag: bool | None) -> bool:
    """Many of transformers' configs say "tied" by default, whichever class they are given to."""
    if flag is False or _own(module, "get_expanded_tied_weights_keys") is not None:
        return False
    if _own(module, "_tied_weights_keys") or _own(module, "tie_word_embeddings") is True:
        return True
    return bool(flag) and not any(_is_of_transformers(_own(module, name)) for name in _HOLDERS_OF_FLAGS)


def _is_withdrawn(pair: Pair, parents: Mapping[str, nn.Module]) -> bool:
    """transformers strikes a tie from this table when a checkpoint has other values for each of the two."""
    path = pair[1]
    while path:
        path = path.rpartition(".")[0]
        table = vars(parents[path]).get("all_tied_weights_keys") if path in parents else None
        if isinstance(table, Mapping) and pair[1].removeprefix(f"{path}.") not in table:
            return True
    return False


def _named_ends(module: nn.Module, view: ModelView) -> list[Pair]:
    """The embedding and the head, where the model has transformers' methods to name them."""
    getters = [_own(module, f"get_{end}_embeddings") for end in ("input", "output")]
    ends = []
    with suppress(NotImplementedError, AttributeError, TypeError):
        ends = [getter(module) for getter in getters]
    paths = {id(each): path for path, each in view.inventory.modules.items()} if ends else {}
    found = [f"{paths[id(end)]}.weight" for end in ends if id(end) in paths]
    return [_as_pair(found)] if len(found) == 2 else []


def _likely_ends(path: str, view: ModelView) -> list[Pair]:
    """An embedding and a head of its shape. There are none if the module has any tie, which may be the one meant."""
    inventory = view.inventory
    inside = {each: module for each, module in inventory.bare_modules.items() if is_within(each, path)}
    embeddings = [f"{each}.weight" for each, module in inside.items() if isinstance(module, nn.Embedding)]
    linears = [f"{each}.weight" for each, module in inside.items() if isinstance(module, nn.Linear)]
    if any(_is_inside(pair, path) for pair in _ties_in(inventory)):
        return []
    shapes = inventory.shapes()
    outer = {tensor.path for tensor in view.layout.tensors if tensor.layer is None}
    for head in reversed(linears):
        shape = shapes.get(head)
        if shape is None or head not in outer:
            continue
        is_head = words.says(head.split(".")[-2], words.HEAD) or (head == linears[-1] and len(set(shape)) > 1)
        alike = [each for each in embeddings if shapes.get(each) == shape]
        if is_head and alike:
            return [(alike[0], head)]
    return []


class UntiedWeights(BuiltInCheck):
    """A tie is one parameter in two places. Whatever makes parameters anew, one place at a time, leaves two: they get
    different gradients and drift apart, and whoever loads the model as a tied one loses the second. Sharing `.data` is
    no tie either, since each gets an update of its own. A tie that training has had and then gives up is a note, as is
    one of which only one side is trained: those take a decision, which a lost tie doesn't.
    """

    collectors = (Ties,)
    skips_after = ()

    def examine(self, step: SampledStep) -> Detection | None:
        broken = step.read(Ties)
        if broken.kind is Break.NONE or (broken.kind is Break.FROZEN_COPIES and broken.have_equal_values):
            return None
        is_unused = (step.info.stepped & ~step.info.has_gradient)[list(broken.rows)].any()
        if broken.basis is Basis.LIKELY and is_unused:  # The forward pass uses the embedding in place of that head.
            return None
        first, second = (step.tensors[row].path for row in broken.rows)
        if broken.kind is Break.IN_MID_RUN:
            return Detection(f"{first} and {second} were tied earlier in this run, and no longer are.", is_note=True)
        seen = f"{first} and {second} were tied before this fit's first step"
        if broken.basis is not Basis.SEEN:
            seen = f"The model says that {first} and {second} are tied"
        if broken.kind is Break.ONE_IS_CHOSEN:
            return Detection(
                f"{seen}, but they are trained apart. Whoever loads the model as a tied one keeps only one of them.",
                is_note=True,
            )
        now = "two parameters, which are trained apart"
        if broken.kind is Break.FROZEN_COPIES:
            now = "two frozen parameters with different values"
        others = f" {broken.count} ties are broken in all." if broken.count > 1 else ""
        return Detection(
            f"{seen}, but they are {now}.{others}",
            advice=(
                "Tie them by assigning the parameter itself, as in head.weight = embedding.weight, or with "
                "tie_weights(). Do so after to_empty, resizing, load_state_dict(assign=True) and whatever else "
                "replaces parameters, and before the optimizer is made. If they are meant to be apart, set "
                "tie_word_embeddings=False."
            ),
            scope=step.parts.name_of(broken.rows[1]),
            tensor=second,
            source="weight",
            value=broken.count,
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(is_structural=True)
