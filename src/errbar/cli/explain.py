"""`errbar explain`: write a saved model's importance and effects as an HTML page."""

import logging
import sys
from pathlib import Path

from errbar.cli import options
from errbar.errors import ErrbarError
from errbar.utils.files import validate_output_path, write_atomically

logger = logging.getLogger(__name__)


def explain(
    model: Path,
    file: Path,
    /,
    *,
    out: Path = Path("explanation.html"),
    target: list[str] | None = None,
    effects: int = 12,
    level: options.Level = 0.9,
    reading: options.FileOptions = options.FileOptions(),  # noqa: B008
    jobs: options.Jobs = -1,
) -> None:
    """Show which columns a model relies on, and how, with credible intervals.

    Args:
        model: A file from errbar fit.
        file: Labeled rows, ideally ones that the model was not fitted on; - is standard input.
        out: The HTML page to write. The importance also goes to standard output, as CSV.
        target: The column of true values, if its name differs from that in training.
        effects: The number of most important columns whose effect is plotted.
    """
    options.validate_level(level)
    options.validate_run_options(jobs=jobs)
    if effects < 0:
        raise ErrbarError(f"--effects must be 0 or more, not {effects}.")
    validate_output_path(out, model, file)

    from errbar.io.writer import open_table_writer
    from errbar.report.explanation_page import Explanation, render_page
    from errbar.tabular.file_prediction import read_labeled_rows
    from errbar.tabular.model import TableModel
    from errbar.utils.parallel import use_workers

    fitted = TableModel.load(model)
    parse_options = reading.to_parse_options()
    with reading.open(file, [*fitted.encoding.columns, *fitted.targets.names]) as table:
        fitted, inputs, y, censoring = read_labeled_rows(fitted, table, parse_options, target or ())
    with use_workers(jobs):
        explanation = Explanation.compute(fitted, inputs, y, level, effects, censoring)
    with write_atomically(out) as path:
        path.write_text(render_page(explanation, model.name, Path(table.name).name), "utf-8")
    with open_table_writer(sys.stdout.buffer) as write_rows:
        write_rows(list(explanation.importance), [c for _, c in explanation.importance.items()])
    logger.info("Wrote %s.", out)
