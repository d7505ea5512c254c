"""Choices that narrow to one: attention that sees one key, a router that takes the same few experts, and a network that
gives all examples the same output.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_layerstats._scopes import MODULE
from lit_layerstats.checks.agreement import Agreements
from lit_layerstats.checks.base import AT_THE_START, FADING, BuiltInCheck, Detection
from lit_layerstats.checks.evidence import bars
from lit_layerstats.checks.finding import Chart
from lit_layerstats.checks.loss import Graph
from lit_layerstats.checks.pace import pace_advice
from lit_layerstats.checks.step import SampledStep
from lit_layerstats.layout import Layout, Scope
from lit_layerstats.stats.attn import Attn
from lit_layerstats.stats.base import Accumulator, Merge, Merged, Plan, Reading, Source
from lit_layerstats.stats.passes import Outcome, Pass, main_tensor
from lit_layerstats.stats.routing import Load, Routing
from lit_layerstats.stats.snapshot import Floats, SourceStats
from lit_layerstats.summary.table import move
from lit_layerstats.tensors.model_view import ModelView
from lit_layerstats.tensors.shards import own_values

# The exponential of a logit beyond this overflows float32: sharp attention needs a small part of it.
_USELESS_LOGIT = 88.0
# The fraction of its greatest entropy that a collapsed layer has left.
_ENTROPY_LEFT = 0.25

# An expert must be due this many choices before its load says anything.
_CHOICES_FOR_EACH = 4
# A router often starts lopsided, and a balancing loss takes some time to spread its tokens.
_LOPSIDED_STEPS = 125
_LOPSIDED_SAMPLES = 3
_MOST_NAMED = 8

_MOST_SITES = 32
_FEWEST_EXAMPLES = 4
# How much of an output is read: examples, features, positions along each other dimension, and elements in all.
_EXAMPLES = 64
_FEATURES = 256
_POSITIONS = 8
_ELEMENTS = 1 << 21
# Outputs must once have been this many times further apart, and further than a new network's often are.
_FALL = 10.0
_DISTINCT = 0.2
# A last batch norm holds outputs apart, so a collapse behind it is slow. It shows as a cosine that leaves 0.
_CENTRED = 0.1
_OFF_CENTRE = 0.35
# A loss that is under this fraction of its start has been solved.
_SOLVED = 0.1


@dataclass
class _FirstAttention:
    step: int
    logit: float
    most_entropy: float
    """Of any sample so far."""


class AttentionCollapse(BuiltInCheck):
    """A softmax is one-hot to float32's precision once its logits are 17 apart, so training has no use for far larger
    ones. A layer's largest must have grown the threshold times from the run's start and far past that, while its
    entropy fell.
    """

    threshold = 10.0
    collectors = (Attn,)
    patience = 2
    causes = (*AT_THE_START, "update_too_large")

    @dataclass
    class State:
        layers: dict[str, _FirstAttention] = field(default_factory=dict)

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return "attn" in step.sources

    def examine(self, step: SampledStep) -> Detection | None:
        attn = step.sources["attn"]
        columns = (attn.values[name].tolist() for name in ("size", "logit_max", "entropy"))
        collapsed = []
        for scope, size, logit, entropy in zip(attn.scopes, *columns, strict=True):
            if scope.detail != "layer" or not size or math.isnan(logit):
                continue
            first = self.state.layers.setdefault(scope.name, _FirstAttention(step.step, logit, entropy))
            if logit > self._limit(first) and entropy < _ENTROPY_LEFT * first.most_entropy:
                collapsed.append((logit, entropy, scope.name))
            first.most_entropy = max(first.most_entropy, entropy)
        if not collapsed:
            return None
        logit, entropy, name = max(collapsed)
        first = self.state.layers[name]
        paths = [output.path for output in step.layout.outputs if output.scope in (name, f"{name}/attention")]
        return Detection(
            f"{name}'s largest attention logit has grown from {first.logit:.3g} at step {first.step} to {logit:.3g} at "
            f"step {step.step}, while its entropy fell from {first.most_entropy:.2g} to {entropy:.2g}: each query "
            "attends to one key, and can't learn another.",
            advice="Normalise the queries and keys (QK norm), which bounds the logits.",
            scope=name,
            tensor=max(paths, key=len, default=None),
            limit=self._limit(first),
            source="attn",
            value=logit,
            reference=first.logit,
        )

    def chart(self, found: Detection) -> Chart:
        return Chart(source="attn", statistic="logit_max", limit=found.limit, bad="high")

    def _limit(self, first: _FirstAttention) -> float:
        return max(_USELESS_LOGIT, self.threshold * abs(first.logit))


@dataclass
class _Lopsided:
    """The samples in a row in which a MoE layer has favoured the same experts."""

    since: int
    totals: list[float]
    """Each expert's fractions of the choices, added up."""
    samples: int = 0
    choices: int = 0


class RouterCollapse(BuiltInCheck):
    """A balanced router gives an eighth of its experts an eighth of the tokens. The threshold is on the fraction that
    this eighth gets, or as many experts as each token takes if those are more. It must be the same experts, step after
    step.
    """

    threshold = 0.95
    collectors = (Routing,)
    causes = ("bad_inputs", "not_training")

    @dataclass
    class State:
        layers: dict[str, _Lopsided] = field(default_factory=dict)

    state: State

    def has_seen_enough(self, step: SampledStep) -> bool:
        return step.age >= _LOPSIDED_STEPS

    def examine(self, step: SampledStep) -> Detection | None:
        collapsed = []
        for load in step.read(Routing):
            busiest = self._follow(load, step.step)
            if busiest is None:
                continue
            past = self.state.layers[load.path]
            is_lasting = step.step - past.since >= _LOPSIDED_STEPS and past.samples >= _LOPSIDED_SAMPLES
            if is_lasting and past.choices >= _CHOICES_FOR_EACH * len(load.fractions):
                collapsed.append((load, busiest))
        if not collapsed:
            return None
        load, busiest = collapsed[0]
        fraction = float(load.fractions[busiest].sum())
        names = ", ".join(map(str, busiest[:_MOST_NAMED])) + (", ..." if len(busiest) > _MOST_NAMED else "")
        message = (
            f"{load.path or 'The model'} gives {fraction:.0%} of its tokens to {len(busiest)} of its "
            f"{len(load.fractions)} experts ({names}) at step {step.step}, as it has since step "
            f"{self.state.layers[load.path].since}, so the others don't train."
        )
        if len(collapsed) > 1:
            message += f" {len(collapsed) - 1} more MoE layers do the same."
        # The limit is on the busiest experts together, and the history has only the very busiest.
        is_one = len(busiest) == 1
        limit = self.threshold if is_one else None
        since = self.state.layers[load.path].since
        chart = Chart(source="routing", statistic="load_max", limit=limit, bad="high", since=since)
        if not is_one:
            fractions = {f"the {len(busiest)} busiest": fraction, "all the others": 1 - fraction}
            evidence = bars("the experts' fraction of the tokens", fractions, levels=(("limit", self.threshold),))
            chart = replace(chart, evidence=evidence)
        return Detection(
            message,
            advice="Add a load-balancing loss or raise its weight, and check that it reaches the router's gradient.",
            scope=load.scope.rpartition("/")[0] or load.scope,
            tensor=load.path,
            limit=self.threshold,
            source="routing",
            value=fraction,
            chart=chart,
        )

    def _follow(self, load: Load, step: int) -> list[int] | None:
        """Count this sample, and give the experts that get nearly all tokens, if there are such."""
        experts = len(load.fractions)
        few = max(round(load.choices / load.tokens), experts // 8)
        if few > experts / 2:
            return None
        anew = _Lopsided(since=step, totals=[0.0] * experts)
        for past in (self.state.layers.pop(load.path, anew), anew):
            totals = np.add(past.totals, load.fractions)
            busiest: list[int] = np.sort(np.argsort(-totals)[:few]).tolist()
            if min(totals[busiest].sum() / totals.sum(), load.fractions[busiest].sum()) > self.threshold:
                self.state.layers[load.path] = _Lopsided(
                    since=past.since,
                    totals=totals.tolist(),
                    samples=past.samples + 1,
                    choices=past.choices + load.choices,
                )
                return busiest
        return None


@dataclass(frozen=True)
class Site:
    """How far one module's outputs differed from one example to the next."""

    path: str
    scope: str
    is_twin: bool
    """Whether one loss depends on several calls of it."""
    width: float
    std: float
    rms: float
    cosine: float


class Spread(Source):
    """Collects the spread of the outputs of each *site*: a module outside the hidden layers that is a network itself,
    or a stack's last layer. Of a large output it reads an even sample.
    """

    name = "spread"
    is_public = False
    follows_data = True

    def __init__(self, plan: Plan, view: ModelView) -> None:
        self._sites = _sites_of(plan.layout)
        self._scopes = tuple(Scope(name, "tensor", ()) for name in self._sites.values())
        super().__init__(plan, view)
        self._sums_channel = self.declare(Merge.SUM, 5 * len(self._sites))
        self._repeats = self.declare(Merge.MAX, len(self._sites))

    def clear(self) -> None:
        self._sums = Accumulator(Merge.SUM, [5] * len(self._sites), self.plan.device)
        self._has_variety: dict[int, Tensor | None] = {}
        self._calls: Counter[tuple[int, Pass]] = Counter()
        self._most_calls = np.zeros(len(self._sites))

    def start_batch(self) -> None:
        modules = self.step.training.view.inventory.modules
        for place, path in enumerate(self._sites):
            if path in modules:
                self.step.taps.tap(self, modules[path], partial(self._enter, place), partial(self._leave, place))

    def _enter(self, place: int, arguments: Any, forward: Pass) -> None:
        """A batch of one prompt, or of one time step, rightly gives one output."""
        given = next((x for x in (*arguments[0], *arguments[1].values()) if isinstance(x, Tensor)), None)
        x = _sample_of(given) if forward.has_gradients else None
        self._has_variety[place] = None if x is None else (x != x[:1]).any()

    def _leave(self, place: int, output: object, forward: Pass) -> None:
        found = output if isinstance(output, Tensor) and output.is_floating_point() else main_tensor(output)
        x = _sample_of(found) if forward.has_gradients else None
        if x is None:
            return
        self._calls[place, forward] += 1
        x = x.float()
        count = len(x)
        directions = torch.nn.functional.normalize(x, dim=1)
        cosine = (directions.sum(0).square().sum() - count) / (count * (count - 1))
        one = torch.ones((), device=x.device)
        sums = torch.stack([one, x.var(0).mean(), x.square().mean(), cosine, one * x.shape[1]])
        is_counted = sums.isfinite().all()
        has_variety = self._has_variety.get(place)
        if has_variety is not None:
            is_counted &= move(has_variety, x.device)  # A network may begin on one device and end on another.
        self._sums.add(place, forward, torch.where(is_counted, sums, 0))

    def after_backward(self, loss: Tensor | None) -> None:
        reached = np.zeros(len(self._sites))
        for (place, forward), count in self._calls.items():
            # A Siamese network may detach one of its two passes.
            reached[place] += count * (forward.group.outcome is not Outcome.EVALUATION)
        self._calls.clear()
        self._most_calls = np.maximum(reached, self._most_calls)

    def end_step(self) -> None:
        self._sums_channel.value = self._sums.result()
        self._repeats.value = None if self._sums_channel.value is None else self._most_calls

    def interpret(self, merged: Merged) -> Reading:
        """For a finding's chart."""
        return Reading({self.name: SourceStats(self._scopes, self._statistics(merged))})

    def result(self, merged: Merged) -> list[Site] | None:
        values = self._statistics(merged)
        if not values["size"].any():
            return None
        columns = (column.tolist() for column in (merged[self._repeats] > 1, *values.values()))
        return [Site(*site) for site in zip(self._sites, self._sites.values(), *columns, strict=True)]

    def _statistics(self, merged: Merged) -> dict[str, Floats]:
        calls, *sums = merged[self._sums_channel].reshape(-1, 5).T
        variance, square, cosine, width = np.array(sums) / np.maximum(calls, 1)
        return {"size": width, "std": variance**0.5, "rms": square**0.5, "similarity": cosine}


@dataclass
class _Widest:
    """A site at the step at which its outputs were furthest apart."""

    step: int
    distance: float = 0.0
    std: float = 0.0
    rms: float = 0.0
    most_std: float = 0.0
    """Of any sample so far."""


class RepresentationCollapse(BuiltInCheck):
    """An output that is the same for all examples holds nothing of them. The threshold is on the mean cosine between
    them; a single number is judged by its spread beside its size. Outputs that were always alike, that only gained an
    offset, that match a constant target, or that still tell each example's target have lost nothing. Where the loss
    only pulls the directions of two of a network's own outputs together, a constant is its optimum, and setting out for
    that is the fault.
    """

    threshold = 0.99
    collectors = (Spread, Graph, Agreements)
    patience = 3
    min_steps = 50
    causes = (*FADING, "bad_inputs", "vanishing_gradient")

    @dataclass
    class State:
        sites: dict[str, _Widest] = field(default_factory=dict)

    state: State

    def can_judge(self, step: SampledStep) -> bool:
        return step.find(Spread) is not None

    def examine(self, step: SampledStep) -> Detection | None:
        graph = step.find(Graph)
        has_no_rivals = graph is not None and graph.takes_lengths and not (graph.has_rivals or graph.is_loss_hidden)
        only_attracts = has_no_rivals and step.optimizer.count <= 1
        sites = [site for site in step.read(Spread) if site.width and site.rms]
        collapsed = [site for site in sites if self._has_collapsed(site, step, only_attracts)]
        if not collapsed:
            return None
        site = collapsed[0]
        past = self.state.sites[site.path]
        if site.width > 1:
            value = site.cosine
            limit = self.threshold if value > self.threshold else _OFF_CENTRE
            reference = 1 - past.distance
            seen = f"the mean cosine between examples is {value:.3f}, and was {reference:.2f} at step {past.step}"
        else:
            value = site.std
            limit = None
            reference = past.most_std
            seen = f"its standard deviation over the examples is {value:.2g}, and has been {reference:.2g}"
        advice = (
            f"{pace_advice(step, site.scope)} Log each term of the loss: one that a constant output satisfies, such as "
            "a KL penalty, would have fallen since then."
        )
        if only_attracts:
            advice = (
                "Detach the target branch, as in cosine(p, z.detach()), or add negatives or a penalty on low variance."
            )
        return Detection(
            f"{site.path or 'The model'} is coming to give all examples the same output: at step {step.step} {seen}.",
            advice=advice,
            scope=site.scope,
            tensor=site.path or None,
            limit=limit,
            source="spread",
            value=value,
            reference=reference,
        )

    def chart(self, found: Detection) -> Chart:
        if found.limit is None:
            return Chart(source="spread", statistic="std", bad="low")
        return Chart(source="spread", statistic="similarity", limit=found.limit, bad="high")

    def _has_collapsed(self, site: Site, step: SampledStep, only_attracts: bool) -> bool:
        """It also counts this sample toward the site's past."""
        # For vectors of one length, the two are the same.
        distance = 1 - site.cosine if site.width > 1 else min(1.0, (site.std / site.rms) ** 2)
        past = self.state.sites.setdefault(site.path, _Widest(step.step))
        if distance > past.distance:
            past = self.state.sites[site.path] = _Widest(step.step, distance, site.std, site.rms, past.most_std)
        past.most_std = max(past.most_std, site.std)
        is_alike = distance < 1 - self.threshold and max(distance * _FALL, _DISTINCT) < past.distance
        if site.width == 1:
            return is_alike and site.std * _FALL < past.most_std
        if site.is_twin and only_attracts:
            return is_alike or (past.distance > 1 - _CENTRED and site.cosine > _OFF_CENTRE)
        is_offset = site.std > 2 * past.std or site.rms > _FALL * past.rms
        if not is_alike or is_offset:
            return False
        progress = step.progress
        is_solved = any(abs(now.loss) < _SOLVED * progress.start for now in progress.levels[-1:])
        agreements = step.find(Agreements)
        tells_rows_apart = agreements is not None and all(term.is_significant for term in agreements.terms)
        return site.is_twin or not (is_solved or tells_rows_apart)


def _sites_of(layout: Layout) -> dict[str, str]:
    """By each site's path, the name of its scope."""
    layers = {output.path: output for output in layout.outputs if output.component is None}
    matrices: Counter[str] = Counter()
    for tensor in layout.tensors:
        names = tensor.path.split(".") if len(tensor.shape or ()) > 1 else []
        for path in (".".join(names[:length]) for length in range(len(names))):
            if path in layers:
                break
            matrices[path] += 1
    lasts = {output.stack: output for output in layers.values()}
    sites = {output.path: output.scope for output in lasts.values()}
    sites |= {path: MODULE + path if path else "model" for path, count in matrices.items() if count > 1}
    return dict(list(sites.items())[:_MOST_SITES])


def _sample_of(tensor: Tensor | None) -> Tensor | None:
    """[examples, values]; None if there are too few examples."""
    x = None if tensor is None else own_values(tensor)
    if x is None or not x.dim() or len(x) < _FEWEST_EXAMPLES or not x.numel():
        return None
    most = [_EXAMPLES, *[_POSITIONS] * (x.dim() - 2), _FEATURES]
    strides = (math.ceil(length / limit) for length, limit in zip(x.shape, most, strict=False))
    x = x[tuple(slice(None, None, stride) for stride in strides)]
    while x.numel() > _ELEMENTS:
        x = x[:, ::2] if x.shape[1] > 1 else x[:, 0]
    return x.reshape(len(x), -1)
