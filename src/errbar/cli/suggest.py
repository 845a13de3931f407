"""`errbar suggest`: write the next experiments for a saved model."""

import sys
from pathlib import Path
from typing import Literal

from errbar.cli import options
from errbar.errors import ErrbarError
from errbar.utils.files import validate_output_path


def suggest(
    model: Path,
    /,
    *,
    count: int = 4,
    objective: Literal["maximize", "minimize", "explore"] = "maximize",
    candidates: Path | None = None,
    bounds: list[str] | None = None,
    target: str | None = None,
    out: Path | None = None,
    level: options.Level = 0.9,
    seed: int | None = None,
    reading: options.FileOptions = options.FileOptions(),  # noqa: B008
) -> None:
    """Suggest a diverse batch of experiments, with their predictions.

    Args:
        model: A file from errbar fit.
        count: The number of experiments.
        objective: explore selects the rows about which the model is least certain.
        candidates: A table of untried rows to select from; - is standard input.
        bounds: A range such as dose=0,10, a fixed value such as age=28, or levels such as
            town=Ayr,Bath. May be repeated. Other columns keep their training range or levels.
        target: The target, or the class whose probability is the objective, if there are several.
        out: A .csv, .tsv, .xlsx or .parquet file. Without it, CSV goes to standard output.
        seed: The random seed; by default that of the model.
    """
    options.validate_level(level)
    options.validate_run_options(seed or 0)
    parsed_bounds = dict(map(_parse_bound, bounds)) if bounds else None
    if out is not None:
        validate_output_path(out, model, candidates)

    import pandas as pd

    from errbar.decisions.experiments import suggest_experiments
    from errbar.io.writer import open_table_writer
    from errbar.tabular.column_matching import match_columns
    from errbar.tabular.file_prediction import make_unique_names
    from errbar.tabular.model import TableModel

    fitted, inputs = TableModel.load(model), None
    if candidates is not None:
        parse_options = reading.to_parse_options()
        with reading.open(candidates, fitted.encoding.columns) as table:
            frame = pd.DataFrame(table.read_columns(parse_options, verbatim=table.names))
            fitted, indices = match_columns(fitted, table, frame, parse_options)
        inputs = frame.iloc[:, indices].set_axis(fitted.encoding.names, axis=1)
    with open_table_writer(out or sys.stdout.buffer) as write_rows:
        rows = suggest_experiments(
            fitted, count, objective, inputs, parsed_bounds, target, level, seed
        )
        if inputs is not None:  # Every column of the file is written, also those that are no input.
            added = rows.iloc[:, inputs.shape[1] :]
            added.columns = make_unique_names(added, table.names)
            rows = pd.concat([frame.loc[rows.index], added], axis=1)
        write_rows(list(rows), [column.reset_index(drop=True) for _, column in rows.items()])


def _parse_bound(text: str) -> tuple[str, list[str]]:
    name, separator, values = text.rpartition("=")
    if not (name and separator):
        raise ErrbarError(f"--bounds takes COLUMN=LOW,HIGH or COLUMN=VALUE, not {text!r}.")
    return name.strip(), options.split_list([values])
