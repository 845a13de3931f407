"""Migration of a model file's JSON tree from format 1 to the current format.

The migration works on the tree and its arrays before any stored type is constructed, so the
dataclasses hold no code for old files. A field that is new in the current format needs no entry
here if its default gives the behavior of format 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Fields = dict[str, Any]
Arrays = dict[str, np.ndarray]

RENAMED_TYPES: dict[str, str] = {
    "categories": "category-encoder",
    "cycles": "cyclic-encoder",
    "spelling": "parse-options",
    "number-targets": "regression-targets",
    "units": "target-transform",
    "request": "model-config",
    "linearised": "laplace-posterior",
    "laplace-factor": "block-curvature",
    "laplace-factored": "block-diagonal-precision",
    "laplace-full": "dense-precision",
    "laplace-kept": "laplace-replay-buffer",
    "factorised-gaussian": "mean-field-gaussian",
    "module-entry": "module-input-scaling",
    "module-part": "module-parameter-group",
}
"""Format-1 type name: current type name."""

_LOCATION_SCALE_FIELDS = {"n_targets": "target_count", "floor": "min_noise_std"}

RENAMED_FIELDS: dict[str, dict[str, str]] = {
    "categories": {"shares": "frequencies", "effects": "target_encoding"},
    "encoding": {
        "named": "has_names",
        "quantities": "numeric_kinds",
        "gaps": "missing_fractions",
        "centre": "offset",
        "cycles": "cyclic_encoders",
        "categories": "category_encoders",
        "left_out": "dropped_columns",
        "spelling": "parse_options",
    },
    "spelling": {"missing": "na_values"},
    "units": {"centre": "offset"},
    "number-targets": {"units": "transform", "whole": "is_integer"},
    "table-model": {"request": "config", "n_rows": "row_count"},
    "conformal": {"stretch": "scale_factor"},
    "gaussian": _LOCATION_SCALE_FIELDS,
    "heteroscedastic": _LOCATION_SCALE_FIELDS,
    "student-t": _LOCATION_SCALE_FIELDS,
    "mixture": _LOCATION_SCALE_FIELDS | {"n_parts": "component_count"},
    "categorical": {"n_classes": "class_count"},
    "bernoulli": {"n_labels": "target_count"},
    "perceptron": {
        "n_inputs": "input_count",
        "hidden": "hidden_sizes",
        "n_outputs": "output_count",
        "ramps": "bins",
    },
    "request": {
        "n_classes": "class_count",
        "hidden": "hidden_layer_sizes",
    },
    "linearised": {"normals": "normal_samples", "rows_seen": "row_count", "kept": "replay_buffer"},
    "laplace-factored": {"factors": "curvatures"},
    "laplace-full": {"root": "cholesky", "sizes": "block_sizes"},
    "factorised-gaussian": {"n_draws": "sample_count"},
    "pbp-posterior": {"times_counted": "row_multiplicity"},
    "module": {"compiled": "use_numba"},
    "module-entry": {"weight": "weight_name", "bias": "bias_name", "centre": "offset"},
    "module-layout": {
        "parts": "groups",
        "n_outputs": "output_count",
        "values_per_row": "activations_per_row",
        "work_per_row": "multiplications_per_row",
        "vectorises": "supports_vmap",
        "stack": "mlp_activation",
    },
    "module-part": {
        "weight": "weight_name",
        "bias": "bias_name",
        "padding": "padding_index",
        "local": "is_local",
    },
    "module-scaling": {"centre": "offset", "entry": "input_scaling"},
}
"""Format-1 type name: {format-1 field name: current field name}."""


def _add_label_rule(fields: Fields, arrays: Arrays) -> None:
    fields["rule"] = {"type": "label-rule", "fields": {"matching": "case-insensitive"}}


def _add_array(arrays: Arrays, name: str, values: np.ndarray) -> dict[str, Any]:
    """Add `values` to `arrays` and return the tree node that refers to them."""
    arrays[f"migrated.{name}"] = values
    return {"array": f"migrated.{name}", "transposed": False}


def _convert_table_model(fields: Fields, arrays: Arrays) -> None:
    """Format 1 imputes the mean, weighs all columns equally and has no margins."""
    encoding = fields["encoding"]["fields"]
    numeric_count = len(encoding["numeric_kinds"]["dict"])
    ones = np.ones(numeric_count + len(encoding["category_encoders"]))
    mean_features = np.zeros((1, arrays[encoding["offset"]["array"]].size), np.float32)
    imputer = {"features": _add_array(arrays, "imputer", mean_features)}
    detector = {
        "margins": _add_array(arrays, "margins", np.zeros((2, numeric_count))),
        "importance": _add_array(arrays, "importance", ones),
        "is_closed": _add_array(arrays, "is_closed", ones > 0),
    }
    fields["imputer"] = {"type": "imputer", "fields": imputer}
    fields["ood_detector"] = {"type": "ood-detector", "fields": detector}
    fields.update(weight_sums=[fields["row_count"], 1.0], outliers="drop", weight_type="frequency")


def _convert_class_targets(fields: Fields, arrays: Arrays) -> None:
    """Format 1 inflates towards equal class frequencies."""
    node = fields["classes"]
    count = len(arrays[node["array"]] if "array" in node else next(iter(node.values())))
    fields["frequencies"] = _add_array(arrays, "frequencies", np.full(count, 1 / count))


def _convert_target_transform(fields: Fields, arrays: Arrays) -> None:
    """Format 1 models log(y + shift), and clips it where the transform now becomes linear."""
    offset, scale = (arrays[fields[name]["array"]].copy() for name in ("offset", "scale"))
    is_log, clip_bound, shift = (
        np.broadcast_to(arrays[fields.pop(name)["array"]], offset.shape)
        for name in ("logged", "reach", "shift")
    )
    fields["bounds"] = []
    for index in np.flatnonzero(is_log).tolist():
        log_ratio = min(clip_bound[index] * scale[index], 100.0)
        value, width = float(0 - shift[index]), float(np.exp(offset[index] + log_ratio))
        offset[index], scale[index] = value + width * (1 - log_ratio), width * scale[index]
        bound = {"target": index, "sign": 1, "value": value, "width": width}
        fields["bounds"].append({"type": "target-bound", "fields": bound})
    fields["offset"] = _add_array(arrays, "target_offset", offset)
    fields["scale"] = _add_array(arrays, "target_scale", scale)


def _remove_log_flag(fields: Fields, arrays: Arrays) -> None:
    del fields["logged"]


CONVERTERS: dict[str, Callable[[Fields, Arrays], None]] = {
    "table-model": _convert_table_model,
    "class-targets": _convert_class_targets,
    "categories": _add_label_rule,
    "units": _convert_target_transform,
    "request": _remove_log_flag,
}
"""Format-1 type name: a function that edits the node's fields in place, after all renaming."""


def migrate_format_1(node: Any, arrays: Arrays) -> Any:
    """Return the tree `node` in the current format. New arrays are added to `arrays`."""
    match node:
        case {"type": str(type_name), "fields": dict(old_fields)}:
            renamed = RENAMED_FIELDS.get(type_name, {})
            fields = {
                str(renamed.get(name, name)): migrate_format_1(value, arrays)
                for name, value in old_fields.items()
            }
            if type_name in CONVERTERS:
                CONVERTERS[type_name](fields, arrays)
            return {"type": RENAMED_TYPES.get(type_name, type_name), "fields": fields}
        case dict():
            return {key: migrate_format_1(value, arrays) for key, value in node.items()}
        case list():
            return [migrate_format_1(value, arrays) for value in node]
    return node
