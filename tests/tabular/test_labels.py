import logging

import numpy as np
import pandas as pd
import polars as pl
import pytest

import errbar
from errbar.cli import main
from errbar.cli.options import FileOptions, TableOptions
from errbar.errors import ErrbarError
from errbar.io.parse_options import ParseOptions
from errbar.serialization.migrations import migrate_format_1
from errbar.serialization.model_file import ModelFile, _Packer
from errbar.tabular.column_encoders import CategoryEncoder
from errbar.tabular.encoding import Encoding
from errbar.tabular.labels import LabelRule
from errbar.tabular.target_column import parse_target


def fit_column(labels, dtype=None, **options):
    return Encoding.fit(pd.DataFrame({"c": pd.Series(labels * 5, dtype=dtype)}), **options)


def find_levels(encoding, labels, dtype=None):
    encoder = encoding.category_encoders[0]
    codes = encoder.find_codes(pd.Series(labels, dtype=dtype), encoding.parse_options)
    return [encoder.levels[code] if code >= 0 else None for code in codes]


def write_csv(directory, **columns):
    pd.DataFrame(columns).to_csv(directory / "table.csv", index=False)
    return directory / "table.csv"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Male", "Male", " MALE", "male ", "None", "NA", None], ["Male", "None", ""]),
        (["7", "7", "007", "7.0", "x", "x", "y", "y", "z"], ["7", "x", "y", "z"]),
        (["New York", "New York", "NEW YORK", "New york", "Hull"], ["New York", "Hull"]),
        (["Co", "CO", "Iron", "Iron", "IRON"], ["Co", "CO", "Iron"]),
        (["a", "A", "b", "B"], ["a", "A", "b", "B"]),
        (["AaBb", "AABB", "aabb", "Aabb"], ["AaBb", "AABB", "aabb", "Aabb"]),
        (["McKay", "Smith", "Smith", "SMITH"], ["McKay", "Smith"]),
        (["NA", "EU", "APAC", None, "N/A"], ["NA", "EU", "APAC", ""]),
        (["NA", "EMEA", "LATAM"], ["NA", "EMEA", "LATAM"]),
        (["NA", "NO", "DE", "FR"], ["NA", "NO", "DE", "FR"]),
        (["Na", "K", "Fe", "NA"], ["Na", "K", "Fe", ""]),
        (["NA", "MALE", "FEMALE"], ["", "MALE", "FEMALE"]),
        (["NA", "YES", "NO"], ["", "YES", "NO"]),
        (["NA", "M", "F"], ["", "M", "F"]),
    ],
)
def test_inferred_levels(labels, expected):
    assert sorted(fit_column(labels).category_encoders[0].levels) == sorted(expected)


def test_case_variants_give_the_features_of_the_clean_column():
    clean = pd.DataFrame({"sex": ["Male", "female"] * 10})
    variants = pd.DataFrame({"sex": [" MALE", "female", " MALE", "Female"] * 5})
    np.testing.assert_array_equal(*(Encoding.fit_transform(X)[1] for X in (clean, variants)))


def test_categorical_dtypes_and_declared_columns_are_literal(caplog):
    labels = ["Male", "MALE", "NA", "None", "null", "7", "007", "", None]
    encodings = [
        fit_column(labels, "category"),
        fit_column(labels, categorical=["c"]),
        Encoding.fit(pl.DataFrame({"c": pl.Series(labels, dtype=pl.Categorical)})),
    ]
    for encoding in encodings:
        assert find_levels(encoding, [*labels, "male"]) == [*labels[:-1], "", None]
    assert not caplog.messages


def test_prediction_applies_the_training_rule_in_any_dtype():
    encoding = fit_column(["Male", "Co", None])
    for dtype in ("str", "category", object):
        assert find_levels(encoding, [" MALE", "CO", "NA"], dtype) == ["Male", None, ""]


def test_format_1_categories_ignore_case():
    packer = _Packer({}, None)
    tree = packer.pack_value(fit_column(["Co", "Ni"]), "model")
    node = tree["fields"]["category_encoders"][0]
    node["type"] = "categories"
    del node["fields"]["rule"]
    encoding = ModelFile(
        "", {}, migrate_format_1(tree, packer.arrays), packer.arrays
    ).deserialize_model()
    assert find_levels(encoding, ["CO", "ni.", "Fe"]) == ["Co", "Ni", None]


def test_merged_and_distinct_variants_are_named(caplog):
    fit_column(["Iron", "Iron", "IRON", "Co", "CO"])
    merged, distinct = caplog.messages
    assert "merged the variants of each label: 'Iron', 'IRON'" in merged
    assert "stay distinct: 'CO', 'Co'" in distinct


def test_command_stores_inferred_and_literal_rules_and_warns_once(tmp_path, caplog):
    labels = ["Male", "Male", "MALE", "NA", "Female"] * 6
    path = write_csv(tmp_path, inferred=labels, declared=labels, id=range(30), y=np.arange(30) / 7)
    options = f"--target y --categorical declared --method map:epochs=2 --out {tmp_path}/model"
    assert main(["fit", str(path), *options.split(), "--jobs", "1"]) == 0
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert ["'inferred'" in warnings[0], "'id'" in warnings[1], len(warnings)] == [True, True, 2]
    model = errbar.load(tmp_path / "model")
    rows = pd.DataFrame(dict.fromkeys(["inferred", "declared"], ("male", "NA", "null", "MALE")))
    assert model.unfamiliar(rows).tolist() == ["declared", "", "declared", ""]
    assert model.categorical == ()


@pytest.mark.parametrize("command", ["compare --methods", "fit --time t --calibrate --method"])
def test_every_split_applies_the_rule_of_the_full_file(command, tmp_path, monkeypatch):
    # Only the last rows show that "NA" is a code, and the splits by time do not train on them.
    labels = ["NA", "OK", "NO"] * 19 + ["US"] * 3
    path = write_csv(tmp_path, region=labels, t=range(60), y=np.arange(60) / 7)
    rules, fit_encoder = [], CategoryEncoder.fit

    def record_rule(name, column, *arguments):
        rules.append(column.rule)
        return fit_encoder(name, column, *arguments)

    monkeypatch.setattr(CategoryEncoder, "fit", record_rule)
    monkeypatch.chdir(tmp_path)
    assert main(f"{command} map:epochs=2 {path} --target y --jobs 1".split()) == 0
    assert len(rules) > 4
    assert set(rules) == {LabelRule("standard-case", na_labels=("NA",))}


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["a", "A", "b", "B"], {}, {"a", "A", "b", "B"}),
        (["NA", "EU", "APAC", None], {}, {"NA", "EU", "APAC"}),
        (["NA", "EU", "APAC", None], {"file": FileOptions(na=["NA"])}, {"EU", "APAC"}),
        (["NA", "Yes", "YES", None], {"categorical": ["y"]}, {"NA", "Yes", "YES"}),
    ],
)
def test_target_classes(tmp_path, labels, options, expected):
    path = write_csv(tmp_path, x=range(20), y=labels * 5)
    assert set(TableOptions(target=["y"], **options).load(path).target) == expected


def test_skipped_na_targets_are_reported_with_the_option(tmp_path, caplog):
    path = write_csv(tmp_path, x=range(20), y=["NA", "Europe", "Asia", None] * 5)
    assert len(TableOptions(target=["y"]).load(path).target) == 10
    assert "Skipped 5 row(s) whose target is 'NA'" in caplog.text
    assert "list 'y' in `categorical`" in caplog.text


def test_labels_are_converted_to_the_classes_of_a_model():
    def convert_labels(labels, classes):
        columns = [pd.Series(labels, name="y")]
        return parse_target(columns, "classification", ParseOptions(), classes=np.array(classes))[0]

    classes = ["NA", "Yes", "YES", "Never"]
    assert convert_labels(["NA", "Yes", "YES", "NEVER", "n/a", None], classes).tolist() == classes
    assert convert_labels(["1.0", "NA", "0"], [False, True]).tolist() == [True, False]
    with pytest.raises(ErrbarError, match="no class 'Maybe'"):
        convert_labels(["Maybe"], classes)
