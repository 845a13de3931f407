"""`errbar export`: write a saved model as an ONNX graph."""

import logging
from pathlib import Path

from errbar.cli import options
from errbar.errors import ErrbarError
from errbar.utils.files import validate_output_path

logger = logging.getLogger(__name__)


def export(model: Path, /, *, out: Path = Path("model.onnx"), quantiles: str | None = None) -> None:
    """Write a saved model as one ONNX graph, which runs without errbar.

    Args:
        model: A file from errbar fit.
        out: The ONNX file to write.
        quantiles: The levels of the output quantiles; 0.05,0.95 by default.
    """
    levels = None if quantiles is None else options.parse_quantiles(quantiles)
    validate_output_path(out, model)

    from errbar.tabular.model import TableModel
    from errbar.tabular.onnx_export.model import export_onnx

    fitted = TableModel.load(model)
    if fitted.task == "classification" and levels:
        raise ErrbarError("--quantiles is for numbers; this model predicts classes.")
    export_onnx(fitted, out, levels)
    logger.info("Wrote %s.", out)
