"""The base class of inference methods, and the model configuration that they fit to a table."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData, Data
from errbar.core.network import Network
from errbar.core.posterior import Posterior
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood, Task
from errbar.likelihoods.registry import get_likelihood_class
from errbar.serialization.registry import stored
from errbar.utils.validation import is_integer, is_positive_number

DEFAULT_HIDDEN_LAYER_SIZES = (50,)


@stored("model-config")
@dataclass(frozen=True)
class ModelConfig:
    """The user's specification of a table model. None and "auto" leave a choice to the method.

    Attributes:
        class_count: The number of classes. Default None: regression.
        likelihood: The name of the likelihood, or a configured one. Default "auto".
        hidden_layer_sizes: The width of each hidden layer. Default None.
        activation: The name of the activation function. Default None.
    """

    class_count: int | None = None
    likelihood: str | Likelihood = "auto"
    hidden_layer_sizes: tuple[int, ...] | None = None
    activation: str | None = None

    def build_likelihood(self, rows: ArrayData) -> Likelihood:
        """Return `likelihood`. A name is configured for the transformed targets of `rows`."""
        name = self.likelihood
        if not isinstance(name, str):
            return name
        task: Task = "regression" if self.class_count is None else "classification"
        cls = get_likelihood_class(name, task)
        likelihood = cls.from_targets(rows.y, self.class_count)
        likelihood.validate_targets(rows.y)
        return likelihood


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """The settings of an inference method, and its capabilities.

    A subclass is a frozen `stored` dataclass whose fields are the settings. It implements `fit`
    and has an entry in `errbar.methods.registry.METHODS`.

    Attributes:
        name: The registry key.
        title: A description for reports.
        supports_modules: Whether it accepts a PyTorch module. Default True.
        supports_partial_fit: Whether it implements `update`. Default False.
        supports_censoring: Whether it fits censored targets, and bounds. Default True.
        selects_architecture: Whether it selects the network and likelihood itself. Default False.
        reinitializes_weights: Whether it discards a module's trained weights. Default False.
        uses_module_dropout: Whether it needs a module's own dropout layers. Default False.
        requires_relu_stack: Whether a module must be linear layers and ReLUs. Default False.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    supports_modules: ClassVar[bool] = True
    supports_partial_fit: ClassVar[bool] = False
    supports_censoring: ClassVar[bool] = True
    selects_architecture: ClassVar[bool] = False
    reinitializes_weights: ClassVar[bool] = False
    uses_module_dropout: ClassVar[bool] = False
    requires_relu_stack: ClassVar[bool] = False

    def __post_init__(self) -> None:  # noqa: B027
        """Validate the settings. A subclass that extends this calls it through `super()`."""

    @classmethod
    def supports_likelihood(cls, likelihood: type[Likelihood]) -> bool:
        """Return whether the method can fit the class `likelihood`. By default it fits all."""
        return True

    @property
    def default_likelihood(self) -> str:
        """The likelihood that replaces "auto" for a table's numeric target without exposure."""
        return "auto"

    @property
    def explicit_settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        settings = {field: getattr(self, field.name) for field in fields(self)}
        return {field.name: value for field, value in settings.items() if value != field.default}

    @property
    def has_explicit_prior(self) -> bool:
        """Whether a `prior_*` setting is given. It then applies to a module's unscaled weights."""
        return any(name.startswith("prior_") for name in self.explicit_settings)

    @property
    def has_explicit_noise(self) -> bool:
        """Whether the noise is given. A module's targets then stay unscaled."""
        return False

    @property
    def uses_pretrained_weights(self) -> bool:
        """Whether a module's weights are used as they are, without training."""
        return False

    @property
    def uses_ood_inflation(self) -> bool:
        """Whether a table model inflates out-of-distribution rows, unless the user decides."""
        return True

    def with_prior_std(self, prior_std: float) -> Self | None:
        """Return settings with the prior N(0, `prior_std`²) on every weight; None if impossible."""
        has_setting = any(field.name == "prior_std" for field in fields(self))
        return replace(self, prior_std=prior_std) if has_setting else None  # type: ignore[call-arg]

    def with_all_weights(self) -> Self:
        """Return settings whose posterior covers all weights, not only the last layer."""
        return self

    @abstractmethod
    def fit(
        self, network: Network, likelihood: Likelihood, data: Data, rng: np.random.Generator
    ) -> Posterior:
        """Infer a posterior over the weights of `network` and the noise of `likelihood`.

        Args:
            network: The architecture and its backend.
            likelihood: The distribution of the targets given the network's outputs.
            data: The standardized training rows.
            rng: The only source of randomness.
        """

    def update(self, posterior: Posterior, data: Data, rng: np.random.Generator) -> Posterior:
        """Return `posterior` conditioned on the new rows `data`, if `supports_partial_fit`."""
        raise NotImplementedError(f"{self.name} does not support partial_fit.")

    def fit_table(
        self, rows: ArrayData, config: ModelConfig, rng: np.random.Generator
    ) -> Posterior:
        """Build the multilayer perceptron and likelihood of `config`, and `fit` them to `rows`."""
        likelihood, sizes = config.build_likelihood(rows), config.hidden_layer_sizes
        sizes = DEFAULT_HIDDEN_LAYER_SIZES if sizes is None else sizes
        activation = config.activation or "relu"
        network = Perceptron(rows.x.shape[1], sizes, likelihood.output_count, activation)
        return self.fit(network, likelihood, rows, rng)

    def validate_setting(self, setting: str, is_valid: bool, expected: str) -> None:
        """Unless `is_valid`, raise an `ErrbarError` that says `setting` must be `expected`."""
        if not is_valid:
            value = getattr(self, setting)
            raise ErrbarError(f"{self.name}: {setting} must be {expected}, not {value!r}.")

    def validate_choice(self, setting: str, *choices: str) -> None:
        """Require `setting` to be one of `choices`."""
        expected = " or ".join(map(repr, choices))
        self.validate_setting(setting, getattr(self, setting) in choices, expected)

    def validate_counts(self, *settings: str) -> None:
        """Require each of `settings` to be a positive integer, or None if that is its default."""
        self._validate_numbers(settings, is_integer, "a positive integer")

    def validate_positive(self, *settings: str) -> None:
        """Require each of `settings` to be positive and finite, or None if that is its default."""
        self._validate_numbers(settings, is_positive_number, "a positive number")

    def _validate_numbers(
        self, settings: tuple[str, ...], is_valid: Callable[[object], bool], expected: str
    ) -> None:
        for setting in settings:
            value, default = getattr(self, setting), getattr(type(self), setting)
            self.validate_setting(setting, value is default or is_valid(value), expected)
