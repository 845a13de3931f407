"""The interface between the experiments and a fitted table model or module posterior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from errbar.io.frames import Table
from errbar.predictive.base import Predictive
from errbar.tabular.encoding import Encoding
from errbar.tabular.ood import OodScores


class EncodedInputs(NamedTuple):
    """Rows in the network's input space.

    Attributes:
        x: The network's inputs, (rows, ...).
        ood: The scores for a table model's imputation and OOD inflation. Default None: neither.
        exposure: Each row's exposure, (rows,), which is never perturbed. Default None.
        table: The rows before encoding, for an external estimator. Default None.
    """

    x: Any
    ood: OodScores | None = None
    exposure: np.ndarray | None = None
    table: Table | None = None


@dataclass(frozen=True)
class Predictor(ABC):
    """A fitted candidate. Scoring and calibration need only `encode_inputs` and `predict`.

    Attributes:
        model: The fitted model: a dataclass with a `posterior` and a `mean_gradient` method.
        has_posterior: Whether `model` has those, for the experiments on samples and gradients.
    """

    has_posterior: ClassVar[bool] = True

    model: Any

    @abstractmethod
    def encode_inputs(self, X: Any) -> EncodedInputs:
        """Convert rows of the user's inputs `X` to the network's input space."""

    @abstractmethod
    def predict(self, inputs: EncodedInputs) -> Predictive:
        """Return the predictive distribution of each row of `inputs`."""

    @abstractmethod
    def compute_input_stds(self, x: Any) -> np.ndarray | None:
        """Return the std of each input in `x`, 0 if it is not numeric; None if none is numeric."""

    def compute_mean_gradient(self, x: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        """Return the gradient with respect to `x` of Σ `cotangents` · predictive mean."""
        return self.model.compute_mean_gradient(x, cotangents)

    def draw_ensemble(self, member_count: int, rng: np.random.Generator) -> Self:
        """Return the ensemble of `member_count` posterior samples."""
        samples = self.model.posterior.draw_samples(member_count, rng)
        return replace(self, model=replace(self.model, posterior=samples))

    def truncate_ensemble(self, member_count: int) -> Self:
        """Return the first `member_count` members of a result of `draw_ensemble`."""
        samples = replace(self.model.posterior, thetas=self.model.posterior.thetas[:member_count])
        return replace(self, model=replace(self.model, posterior=samples))


def get_numeric_inputs(encoding: Encoding) -> dict[str, int]:
    """Return the feature index of each column of numbers, except the exposure."""
    return {name: i for name, i in encoding.number_features.items() if name != encoding.exposure}


def build_numeric_mask(encoding: Encoding) -> np.ndarray | None:
    """Return 1 for each feature that is a standardized number, else 0; None if there is none."""
    indices = list(get_numeric_inputs(encoding).values())
    return (
        np.isin(np.arange(encoding.feature_count), indices).astype(np.float32) if indices else None
    )


class TablePredictor(Predictor):
    """A `TableModel`, whose encoded numeric inputs are standardized."""

    def encode_inputs(self, X: Any) -> EncodedInputs:
        return EncodedInputs(*self.model.encode_rows(X))

    def predict(self, inputs: EncodedInputs) -> Predictive:
        return self.model.predict_encoded(inputs.x, inputs.ood, inputs.exposure)

    def compute_input_stds(self, x: Any) -> np.ndarray | None:
        return build_numeric_mask(self.model.encoding)


class ModulePredictor(Predictor):
    """A `ModulePosterior`. Only a single floating-point input counts as numeric."""

    def encode_inputs(self, X: Any) -> EncodedInputs:
        is_float_tensor = hasattr(X, "is_floating_point") and X.is_floating_point()
        return EncodedInputs(self.model.posterior.network.to_numpy(X) if is_float_tensor else X)

    def predict(self, inputs: EncodedInputs) -> Predictive:
        return self.model.predict_dist(inputs.x)

    def compute_input_stds(self, x: Any) -> np.ndarray | None:
        if not (isinstance(x, np.ndarray) and x.dtype.kind == "f"):
            return None
        # Each column has its own unit, whereas the pixels of an image have a common one.
        return x.std(axis=0) if x.ndim == 2 else np.full(x.shape[1:], x.std())
