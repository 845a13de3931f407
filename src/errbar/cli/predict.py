"""`errbar predict`: stream a table's rows with their predictions."""

import logging
import math
import sys
from pathlib import Path

from errbar.cli import options
from errbar.errors import ErrbarError
from errbar.utils.files import validate_output_path

logger = logging.getLogger(__name__)


def predict(
    model: Path,
    file: Path,
    /,
    *,
    out: Path | None = None,
    level: float | None = None,
    quantiles: str = "",
    above: list[float] | None = None,
    reading: options.FileOptions = options.FileOptions(),  # noqa: B008
    jobs: options.Jobs = -1,
) -> None:
    """Add predictions and error bars to the rows of a table.

    Args:
        model: A file from errbar fit.
        file: The rows to predict; - is standard input.
        out: A .csv, .tsv, .xlsx or .parquet file. Without it, CSV goes to standard output.
        level: The nominal coverage of the intervals; 0.9 by default. For classes, it adds the
            prediction set at that level.
        quantiles: Additional quantiles to write, such as 0.05,0.5,0.95.
        above: Also write the probability that the target exceeds this value.
    """
    if level is not None:
        options.validate_level(level)
    options.validate_run_options(jobs=jobs)
    levels = options.parse_quantiles(quantiles)
    if any(map(math.isnan, above or ())):
        raise ErrbarError("--above takes a number, not nan.")
    if out is not None:
        validate_output_path(out, model, file)

    from errbar.io.writer import open_table_writer
    from errbar.tabular.file_prediction import OutputConfig, write_predictions
    from errbar.tabular.model import TableModel

    fitted = TableModel.load(model)
    outputs = OutputConfig(level, levels, tuple(above or ()))
    parse_options = reading.to_parse_options()
    with (
        reading.open(file, fitted.encoding.columns) as table,
        open_table_writer(out or sys.stdout.buffer, table.schema) as writer,
    ):
        row_count, ood_count = write_predictions(
            fitted, table, parse_options, outputs, writer, jobs
        )
    ood_note = f"; {ood_count:,} are out of distribution (see unfamiliar)" if ood_count else ""
    destination = f" into {out}" if out else ""
    logger.info("Predicted %s row(s)%s%s.", f"{row_count:,}", destination, ood_note)
