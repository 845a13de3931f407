"""Adam training under a given prior, with no tuning by the marginal likelihood."""

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network
from errbar.likelihoods.base import Likelihood
from errbar.training.map import MAPTrainingConfig
from errbar.training.optimizer import AdamOptimizer
from errbar.training.schedules import plan_training
from errbar.utils.arrays import Array


class FixedPriorTrainer:
    """One run of `network` on `data` with the settings in `config`; `rng` orders the batches."""

    def __init__(
        self,
        network: Network,
        likelihood: Likelihood,
        data: Data,
        rng: np.random.Generator,
        config: MAPTrainingConfig,
    ) -> None:
        self._network, self._data, self._rng, self._config = network, data, rng, config
        plan = plan_training(
            network, data.row_count, config.epochs, config.batch_size, config.effort
        )
        self._objective = network.create_objective(
            likelihood, data, plan.batch_size, rng, dropout=config.dropout_rate
        )
        self._step_count = plan.count_steps(self._objective)

    def train_theta(
        self,
        theta: Array,
        prior_precision: float | Array,
        prior_mean: float | Array = 0.0,
        *,
        freeze_noise: bool = False,
    ) -> dict[str, np.ndarray]:
        """Train `theta` in place, and return the history of the loss.

        The prior is as for `AdamOptimizer`; a `prior_precision` of 0 is a flat prior. The noise
        parameters are trained with the weights, unless `freeze_noise`.
        """
        network, step_count, rate = self._network, self._step_count, self._config.learning_rate
        optimizer = AdamOptimizer(
            network, self._objective, theta, step_count, prior_precision, rate, prior_mean
        )
        if freeze_noise:
            optimizer.freeze_parameters(slice(network.weight_count, None))
        optimizer.run_until(step_count)
        history = optimizer.compute_loss_history(self._data.row_count)
        has_dropout = self._config.dropout_rate > 0
        network.update_statistics(
            theta, self._data, self._rng, history["epoch"][-1], dropout=has_dropout
        )
        return history
