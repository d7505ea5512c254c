"""The parameters, after the step."""

from lit_layerstats.sources.base import Source
from lit_layerstats.summary import summarize


class Weight(Source):
    name = "weight"

    def end_step(self) -> None:
        weights = self.training.weights()
        self.readings.tables[self.name] = summarize(weights, histograms=self.plan.histograms, device=self.plan.device)
