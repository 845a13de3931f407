"""`errbar fit`: fit a model to a table and write the model file."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from errbar.cli import options
from errbar.utils.files import validate_output_path

logger = logging.getLogger(__name__)


def fit(
    file: Path,
    /,
    *,
    table: options.TableOptions = options.TableOptions(),  # noqa: B008
    out: Path = Path("model.safetensors"),
    method: str = "auto",
    hidden: options.Hidden = None,
    likelihood: options.Likelihood = "auto",
    outliers: options.Outliers = "keep",
    weight_type: options.WeightType = "importance",
    ood_inflation: Annotated[bool | None, Parameter(negative="--no-ood-inflation")] = None,
    calibrate: bool = False,
    class_conditional: bool = False,
    seed: options.Seed = 0,
    jobs: options.Jobs = -1,
) -> None:
    """Fit a model to a table and save it.

    Args:
        file: A CSV, TSV, whitespace, Excel or Parquet table; - is standard input.
        out: The model file to write.
        method: A name, with any settings: auto, laplace, pbp, renyi:alpha=0, ...
        ood_inflation: Widen the predictions of out-of-distribution rows.
        calibrate: Hold out a fifth of the rows, and calibrate the intervals on them. With --time,
            the latest fifth is forecast for that, and the saved model is fitted on all rows.
        class_conditional: Calibrate so that the prediction sets cover every class. It implies
            --calibrate.
    """
    options.validate_run_options(seed, jobs)
    hidden_sizes, bounds = options.parse_hidden(hidden), options.parse_bounds(table.bounds)
    validate_output_path(out, file)
    calibrate = calibrate or class_conditional
    if (table.group or table.time) and not calibrate:
        logger.warning("No rows are held out by --group or --time without --calibrate.")

    from errbar.methods.registry import resolve_method
    from errbar.tabular.holdout import calibrate_by_time, reject_censoring, split_for_calibration
    from errbar.tabular.model import TableModel
    from errbar.utils.parallel import use_workers

    settings = resolve_method(method)
    data = table.load(file)
    X, y, held_out = data.features, data.target, None
    if calibrate:
        reject_censoring(data.censoring)
    if calibrate and data.times is None:
        split = split_for_calibration(data, weight_type, seed)
        held_out = X.iloc[split.test], y[split.test]
        X, y = X.iloc[split.train], y[split.train]

    start_time = time.perf_counter()
    with use_workers(jobs):
        model = TableModel.fit(
            X,
            y,
            task=data.task,
            method=settings,
            hidden_layer_sizes=hidden_sizes,
            likelihood=likelihood,
            bounds=bounds,
            exposure=data.exposure,
            censoring=data.censoring,
            outliers=outliers,
            weight_type=weight_type,
            ood_inflation=ood_inflation,
            classes=data.classes,
            target_names=data.target_names,
            numeric=data.numeric,
            categorical=data.label_rules,
            random_state=seed,
        )
        seconds = time.perf_counter() - start_time
        logger.info("Fitted %s to %s rows in %.1f s.", method, f"{model.row_count:,}", seconds)
        if held_out is not None:
            model = model.calibrate(*held_out, class_conditional)
            logger.info("Calibrated on %s held-out rows.", f"{len(held_out[1]):,}")
        elif calibrate and data.times is not None:
            model = calibrate_by_time(model, X, y, data.times, class_conditional)
    parse_options = replace(data.parse_options, decimal=None)  # Detected anew in each file.
    encoding = replace(model.encoding, parse_options=parse_options)
    # The label rules are saved in the encoding, not as a parameter of the estimator.
    replace(model, categorical=(), encoding=encoding, event_column=data.event).save(out)
    logger.info("Saved %s.", out)
