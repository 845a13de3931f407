"""The `preset` setting of the methods that implement a published algorithm."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from errbar.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class PublishedMethod(Method):
    """A method whose default adds corrections to a paper's algorithm, each with its own setting.

    A setting that a preset defines has the default None, which stands for the preset's value.

    Attributes:
        preset: "default", or "paper" for the published algorithm with no correction, inflation or
            smoothing. Explicit settings override it. Default "default".
        presets: For each preset, the values of the settings that are None.
    """

    presets: ClassVar[dict[str, dict[str, Any]]]

    preset: Literal["default", "paper"] = "default"

    @property
    def uses_ood_inflation(self) -> bool:
        return self.preset != "paper"

    def resolve_preset(self) -> Self:
        """Return a copy in which the `preset` has filled in every setting that it defines."""
        values = self.presets[self.preset].items()
        return replace(self, **{key: value for key, value in values if getattr(self, key) is None})

    def validate_switches(self, *settings: str) -> None:
        """Require each of `settings` to be True, False or None."""
        for setting in settings:
            is_valid = getattr(self, setting) in (True, False, None)
            self.validate_setting(setting, is_valid, "true or false")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate_choice("preset", *self.presets)
