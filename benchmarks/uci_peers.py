"""Other libraries' probabilistic regressors, adapted to the errbar interface that uci.py uses."""

from typing import NamedTuple, Self

import numpy as np
from scipy import special, stats


class GaussianMixture(NamedTuple):
    """An equally weighted Gaussian mixture; both fields have shape (components, rows)."""

    locations: np.ndarray
    scales: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.locations.mean(axis=0)

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        return special.logsumexp(stats.norm.logpdf(y, *self), axis=0) - np.log(len(self.scales))

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return stats.norm.cdf(y, *self).mean(axis=0)

    def sf(self, y: np.ndarray) -> np.ndarray:
        return stats.norm.sf(y, *self).mean(axis=0)


class NGBoost:
    """NGBRegressor at its defaults."""

    package = "ngboost"

    def __init__(self, seed: int) -> None:
        from ngboost import NGBRegressor

        self.model = NGBRegressor(random_state=seed, verbose=False)

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        self.model.fit(x, y)
        return self

    def predict_dist(self, x: np.ndarray) -> GaussianMixture:
        normal = self.model.pred_dist(x)
        return GaussianMixture(normal.loc[None], normal.scale[None])


class BayesianDeepEnsemble:
    """sklearn-contrib-bde: eight 2x16 networks, sampled by microcanonical Langevin dynamics."""

    package = "sklearn-contrib-bde"

    def __init__(self, seed: int) -> None:
        from bde import BdeRegressor

        self.model = BdeRegressor(
            n_members=8,
            hidden_layers=[16, 16],
            seed=seed,
            epochs=1000,
            patience=20,
            warmup_steps=5000,
            n_samples=2000,
            n_thinning=10,
        )

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        from sklearn.preprocessing import StandardScaler

        self.scaler, self.y_mean, self.y_std = StandardScaler(), y.mean(), y.std()
        self.model.fit(self.scaler.fit_transform(x), (y - self.y_mean) / self.y_std)
        return self

    def predict_dist(self, x: np.ndarray) -> GaussianMixture:
        raw = np.array(self.model.predict(self.scaler.transform(x), raw=True), float)
        location, raw_scale = raw.reshape(-1, len(x), 2).transpose(2, 0, 1)
        scale = np.logaddexp(0, raw_scale) + 1e-6
        return GaussianMixture(self.y_mean + self.y_std * location, self.y_std * scale)


PEERS = {"ngboost": NGBoost, "bde": BayesianDeepEnsemble}
