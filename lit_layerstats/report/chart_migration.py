"""Gives a chart to the findings that version 0.1 stored without one. It knows that version's checks, and no others."""

import math
from dataclasses import replace

from lit_layerstats.checks import Chart
from lit_layerstats.history.format import StoredFinding

_LARGEST_FLOAT16 = 65_504
_STRUCTURAL = ("eval_mode", "double_softmax", "unregistered_parameters", "same_data_on_ranks")


def migrate_chart(finding: StoredFinding, threshold: float) -> Chart:
    """`threshold` is that of the finding's check, or NaN for a history that doesn't say."""
    name = finding["name"]
    reference = finding["reference"]
    if name in _STRUCTURAL:
        return Chart(is_structural=True)
    chart = _of_bad_start(finding, threshold) if name == "bad_initialization" else _of_others(finding, threshold)
    if chart.source is not None and chart.limit is not None and not math.isfinite(chart.limit):
        return replace(chart, limit=None, marks=(("compared with", reference),))
    return chart


def _of_bad_start(finding: StoredFinding, threshold: float) -> Chart:
    reference = finding["reference"]
    if finding["source"] == "weight" and reference == _LARGEST_FLOAT16:
        return Chart(source="weight", statistic="absmax", limit=reference, bad="high", shows="tensor")
    if finding["source"] == "weight":
        return Chart(source="weight", statistic="std", bad="low", shows="tensor")
    if finding["scope"] != "model":
        return Chart(source="act", statistic="rms", marks=(("the input", reference),))
    return Chart(limit=max(reference * threshold, reference + 10), bad="high", marks=(("a guess", reference),))


def _of_others(finding: StoredFinding, threshold: float) -> Chart:
    reference = finding["reference"]
    over = Chart(limit=reference, bad="high")
    under_its_past = Chart(limit=reference * threshold, bad="low", is_limit_shared=False)
    # These checks' limits follow from more of the run's past than a finding has.
    far_over_its_past = Chart(bad="high", is_limit_shared=False, marks=(("earlier", reference),))
    gradient = Chart(source="grad", statistic="rms")
    update = Chart(source="update", statistic="ratio", bad="low", absent="no update", otherwise=gradient)
    nonfinite = Chart(source="weight", statistic="nonfinite_frac", limit=threshold, bad="high")
    charts = {
        "nonfinite": replace(
            nonfinite,
            source=finding["source"],
            scalars=("loss", "loss_scale"),
            otherwise=replace(nonfinite, source="grad", otherwise=nonfinite),
        ),
        "replicas_diverged": replace(over, source="replicas", statistic="gap", shows="tensor"),
        "not_in_optimizer": update,
        "stale_gradients": Chart(source="grad", statistic="norm_l2", is_structural=True),
        "not_training": replace(update, limit=threshold, scalars=("lr",)),
        "weights_shrinking": replace(under_its_past, source="weight", statistic="rms", shows="matrices"),
        "saturation": replace(over, source=finding["source"], statistic="saturated_frac"),
        "loss_diverged": Chart(bad="high", scalars=("loss", "lr"), marks=(("its best", reference),)),
        "attention_collapse": replace(
            over, source="attn", statistic="logit_max", limit=max(threshold * abs(reference), 88)
        ),
        "activation_growth": replace(far_over_its_past, source="act", statistic="rms"),
        "gradient_spike": replace(far_over_its_past, source="grad", statistic="norm_l2"),
        "update_too_large": replace(over, source="update", statistic="ratio"),
        "router_collapse": replace(over, source="routing", statistic="load_max"),
        "dead_units": replace(
            over,
            source="units",
            statistic="dead_frac",
            shows="tensor",
            otherwise=Chart(source="grad", statistic="zero_frac"),
        ),
        "vanishing_gradient": replace(gradient, limit=reference * threshold, bad="low"),
        "no_gradient": replace(gradient, bad="low", absent="no gradient"),
        "updates_lost": replace(over, source="update", statistic="zero_frac", shows="tensor"),
        "representation_collapse": replace(over, source="spread", statistic="similarity", limit=threshold),
    }
    return charts.get(finding["name"], Chart())
