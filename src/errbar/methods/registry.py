"""The registry of methods, which the command, the estimators, the report and the tests read.

A method's module is imported on first use, because importing all of them would add 5% to the
start-up of `errbar predict`. No method imports this module.
"""

from dataclasses import fields, replace
from pkgutil import resolve_name
from typing import Any

from errbar.errors import ErrbarError
from errbar.methods.base import Method

METHODS = {
    "pbp": "errbar.methods.pbp:PBP",
    "laplace": "errbar.methods.laplace:Laplace",
    "renyi": "errbar.methods.variational.renyi:Renyi",
    "pvi": "errbar.methods.variational.pvi:PVI",
    "map": "errbar.methods.map:MAP",
    "dropout": "errbar.methods.dropout:Dropout",
    "hmc-linear": "errbar.methods.mcmc.hmc:LinearHMC",
    "hmc": "errbar.methods.mcmc.hmc:HMC",
    "ensemble": "errbar.methods.ensemble:DeepEnsemble",
    "langevin": "errbar.methods.mcmc.langevin:Langevin",
    "auto": "errbar.methods.auto:Auto",
    "swag": "errbar.methods.swag:SWAG",
    "ivon": "errbar.methods.ivon:IVON",
}
"""Method name: `module:class` of its settings."""
DEFAULT_METHOD = "auto"
DEFAULT_COMPARISON = ("pbp", "laplace", "renyi", "pvi", "map", "dropout", "hmc-linear")


def load_method_class(name: str) -> type[Method]:
    """Import the settings class of the method `name`, which also registers its stored types."""
    if name not in METHODS:
        raise ErrbarError(f"Unknown method {name!r}; choose from {', '.join(METHODS)}.")
    return resolve_name(METHODS[name])


def resolve_method(method: str | Method) -> Method:
    """Parse a `method` string such as `renyi:alpha=0:epochs=500`; return a `Method` unchanged."""
    if isinstance(method, Method):
        return method
    if not isinstance(method, str):
        raise ErrbarError(f"method must be a name or a settings object, not {method!r}.")
    name, *assignments = (token.strip() for token in method.split(":"))
    settings = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise ErrbarError(f"Write a setting as key=value, not {assignment!r}, in {method!r}.")
        if "=" in text:
            raise ErrbarError(f"Separate the settings in {method!r} with colons.")
        settings[key.strip().replace("-", "_")] = _parse_value(text.strip())
    return replace_settings(load_method_class(name.lower())(), settings)


def replace_settings(method: Method, settings: dict[str, Any]) -> Method:
    """Return a copy of `method` with the values in `settings`; raise for an unknown key."""
    names = [field.name for field in fields(method)]
    for key in settings:
        if key not in names:
            raise ErrbarError(f"{method.name} has no setting {key!r}; it has {', '.join(names)}.")
    return replace(method, **settings)


def format_method_label(method: str | Method) -> str:
    """Return a string `method` stripped, and a `Method` as its name and non-default settings."""
    if isinstance(method, str):
        return method.strip()
    assignments = [f"{key}={value}" for key, value in method.explicit_settings.items()]
    return ":".join([method.name, *assignments])


def _parse_value(text: str) -> Any:
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)
