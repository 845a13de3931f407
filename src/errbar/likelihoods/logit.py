"""The base class of likelihoods whose outputs are the logits of classes or labels."""

from dataclasses import replace
from typing import Unpack

from errbar.likelihoods.base import Likelihood, PredictiveOptions
from errbar.predictive.base import Predictive
from errbar.predictive.chunks import OutputChunks
from errbar.predictive.classification import ClassificationPredictive


class LogitLikelihood(Likelihood):
    """A classification likelihood: one choice of class with a softmax, else independent labels."""

    task = "classification"
    has_logit_outputs = True

    def build_predictive(
        self, chunks: OutputChunks, **options: Unpack[PredictiveOptions]
    ) -> Predictive:
        is_multilabel = not self.has_softmax_link
        dist = ClassificationPredictive.from_chunks(chunks, is_multilabel, options.get("classes"))
        return replace(dist, inflation=options.get("inflation"))
