"""`errbar score`: score a saved model on labeled rows."""

import json as json_format
import math
from pathlib import Path

from errbar.cli.options import FileOptions, Level, validate_level
from errbar.utils.files import validate_output_path, write_atomically


def score(
    model: Path,
    file: Path,
    /,
    *,
    target: list[str] | None = None,
    event: str | None = None,
    level: Level = 0.9,
    json: Path | None = None,
    reading: FileOptions = FileOptions(),  # noqa: B008
) -> None:
    """Score a saved model on rows whose target is known.

    Args:
        model: A file from errbar fit.
        file: Labeled rows that the model was not fitted on; - is standard input.
        target: The column of true values, if its name differs from that in training.
        event: The column that is 0 where the target is right-censored; by default, as in training.
        json: Also write the scores to this file.
    """
    validate_level(level)
    if json is not None:
        validate_output_path(json, model, file)

    from errbar.tabular.file_prediction import score_table
    from errbar.tabular.model import TableModel

    fitted = TableModel.load(model)
    parse_options = reading.to_parse_options()
    with reading.open(file, [*fitted.encoding.columns, *fitted.targets.names]) as table:
        row_count, scores = score_table(fitted, table, parse_options, target or (), level, event)
    print(f"{'rows':<18} {row_count}")
    for name, value in scores.items():
        text = "undefined" if math.isnan(value) else f"{value:.6g}"
        print(f"{name:<18} {text}" + (f"  (nominal {level:g})" if name == "coverage" else ""))
    if json is not None:
        finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
        record = {"method": fitted.method.name, "rows": row_count, "level": level, **finite}
        with write_atomically(json) as path:
            path.write_text(json_format.dumps({"scores": [record]}, indent=2) + "\n")
