"""Deterministic networks sampled from a table model's posterior, in the targets' units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from errbar.core.posterior import Samples
from errbar.errors import ErrbarError
from errbar.io.frames import TableLike
from errbar.predictive.base import Predictive, RandomState
from errbar.tabular import torch_export
from errbar.tabular.means import compute_sample_means
from errbar.tabular.model import TableModel
from errbar.utils.limits import check_limit
from errbar.utils.random import as_seed
from errbar.utils.validation import validate_integer


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(Sequence[Any]):
    """Equally weighted posterior samples, as `sample_networks` returns them.

    An index gives a `SampledNetwork`, and a slice a smaller ensemble. `X` is an array or a data
    frame of shape (rows, columns), with the training columns.
    """

    model: TableModel

    @classmethod
    def from_model(cls, model: TableModel, count: int, random_state: RandomState = None) -> Self:
        """Sample `count` networks. `random_state` defaults to the seed of `model`."""
        count = validate_integer("count", count)
        check_limit("model bytes", 4 * count * model.posterior.network.weight_count, "the ensemble")
        rng = np.random.default_rng(model.seed if random_state is None else as_seed(random_state))
        samples = model.posterior.draw_samples(count, rng)
        return cls(replace(model, posterior=samples, calibration=None))

    @property
    def thetas(self) -> np.ndarray:
        """Shape (networks, parameters): the weights, then the noise parameters, standardized."""
        return cast(Samples, self.model.posterior).thetas

    def __len__(self) -> int:
        return len(self.thetas)

    def __repr__(self) -> str:
        return f"<Ensemble of {len(self)} network(s)>"

    def __getitem__(self, index: int | slice) -> Any:
        thetas = np.atleast_2d(self.thetas[index])
        if len(thetas) == 0:
            raise ErrbarError("An ensemble needs at least one network.")
        posterior = replace(cast(Samples, self.model.posterior), thetas=thetas)
        subset = Ensemble(replace(self.model, posterior=posterior))
        return subset if isinstance(index, slice) else SampledNetwork(subset)

    def predict(self, X: TableLike) -> np.ndarray:
        """Return each network's mean or label, (networks, rows) or (networks, rows, targets)."""
        means = self._compute_means(X)
        if self.model.targets.classes is not None:
            return self.model.targets.classes[means.argmax(axis=-1)]
        return means[..., 0] if means.shape[-1] == 1 else means

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Return each network's class probabilities, (networks, rows, classes)."""
        if self.model.task == "regression":
            raise ErrbarError("predict_proba needs a classifier; these networks are regressors.")
        return self._compute_means(X)

    def predict_dist(self, X: TableLike) -> Predictive:
        """Return the mixture of the networks' distributions, with noise and OOD inflation."""
        return self.model.predict_dist(X)

    def _compute_means(self, X: TableLike) -> np.ndarray:
        likelihood, transform = self.model.posterior.likelihood, self.model.targets.transform
        rows = self.model.encode_rows(X)
        chunks = self.model.compute_outputs(rows, stratify=False)
        means = np.hstack(
            chunks.map(lambda _, out: compute_sample_means(likelihood, transform, out))
        )
        means = means if rows.exposure is None else means * rows.exposure[:, None]
        imputation_count = len(means) // len(self)
        return means.reshape(len(self), imputation_count, *means.shape[1:]).mean(axis=1)


@dataclass(frozen=True, eq=False)
class SampledNetwork:
    """One deterministic network with its table's encoding. `X` is as for `Ensemble`."""

    ensemble: Ensemble

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the mean or label, (rows,) or (rows, targets)."""
        return self.ensemble.predict(X)[0]

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Return the class probabilities, (rows, classes)."""
        return self.ensemble.predict_proba(X)[0]

    def predict_dist(self, X: TableLike) -> Predictive:
        """Return the network's distribution, with noise and OOD inflation."""
        return self.ensemble.predict_dist(X)

    def to_torch(self) -> Any:
        """Return an `nn.Sequential` from `torch_inputs` to means (rows, targets), or to logits."""
        return torch_export.build_module(self.ensemble.model, self.ensemble.thetas[0])

    def torch_inputs(self, X: TableLike) -> np.ndarray:
        """Return that module's float32 inputs: the columns of `X`, if all are complete numbers."""
        return torch_export.compute_module_inputs(self.ensemble.model.encoding, X)
