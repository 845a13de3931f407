"""`errbar compare`: rank methods on the same splits, and write the study's HTML report."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import asdict, replace
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from errbar.cli import options
from errbar.errors import ErrbarError
from errbar.utils.files import validate_output_path

if TYPE_CHECKING:
    from errbar.evaluation.runner import ProgressCallback
    from errbar.tabular.dataset import Dataset

logger = logging.getLogger(__name__)

PROGRESS_LINE_COUNT = 10


def compare(
    file: Path | None = None,
    /,
    *,
    table: options.TableOptions = options.TableOptions(),  # noqa: B008
    methods: Annotated[list[str] | None, Parameter(show_default=False)] = None,
    hidden: options.Hidden = "50",
    activation: str = "relu",
    likelihood: options.Likelihood = "auto",
    outliers: options.Outliers = "keep",
    weight_type: options.WeightType = "importance",
    splits: int = 5,
    members: int | None = None,
    study: bool = False,
    reference: bool = False,
    reference_sampler: str | None = None,
    ood_feature: str | None = None,
    out: Path | None = None,
    json: Path | None = None,
    seed: options.Seed = 0,
    jobs: options.Jobs = -1,
    scheduler: str | None = None,
) -> int:
    """Rank methods on a table, and evaluate each one's uncertainty.

    The exit status is 1 if any method failed; the others still finish.

    Args:
        file: A CSV, TSV, whitespace, Excel or Parquet table. By default, the diabetes data.
        methods: Names with any settings, joined by commas: pbp,laplace,renyi:alpha=0,auto. By
            default pbp, laplace, renyi, pvi, map, dropout and hmc-linear.
        activation: The hidden layers' activation function.
        splits: The number of train/test splits.
        members: Score ensembles of this many posterior samples, not each method's own predictive.
        study: Also evaluate ensemble size, covariate shift, OOD detection and adversarial attacks.
        reference: Also measure each method's distance from HMC, under one shared prior. It takes
            up to three HMC fits.
        reference_sampler: The settings of that HMC, which include the shared prior:
            hmc:prior_std=0.5:samples=2000. Implies --reference.
        ood_feature: The input whose top fifth and middle third are the study's OOD regions.
        out: Run the study and write it as one HTML page.
        json: Write the results to this file, as tidy tables.
        scheduler: Run on the Dask cluster at this address, such as tcp://HOST:8786.
    """
    options.validate_run_options(seed, jobs)
    hidden_sizes, bounds = options.parse_hidden(hidden), options.parse_bounds(table.bounds)
    study = study or out is not None
    sampler = reference if reference_sampler is None else reference_sampler
    if ood_feature is not None and not (study or sampler):
        raise ErrbarError("--ood-feature requires the study; add --study, --out or --reference.")
    for output in filter(None, (out, json)):
        validate_output_path(output, file)
    if out is not None and json is not None and out.resolve() == json.resolve():
        raise ErrbarError(f"--out and --json both name {out}.")

    from rich.console import Console

    from errbar import comparison
    from errbar.evaluation.candidates import parse_methods
    from errbar.evaluation.dask import connect_to_cluster
    from errbar.report import terminal

    sources = None if methods is None else parse_methods(options.split_list(methods))
    data = _load_diabetes(table) if file is None else table.load(file)
    shared: dict[str, Any] = {  # Flags that have the name of their Python parameter.
        "activation": activation,
        "likelihood": likelihood,
        "outliers": outliers,
        "weight_type": weight_type,
        "splits": splits,
        "members": members,
        "ood_feature": ood_feature,
    }
    backend = nullcontext() if scheduler is None else connect_to_cluster(scheduler)
    with backend, _track_progress() as progress:
        result = comparison.compare(
            data.features,
            _label_targets(data),
            sources,
            task=data.task,
            hidden_layer_sizes=hidden_sizes or (),
            bounds=bounds,
            exposure=data.exposure,
            censoring=data.censoring,
            groups=data.groups,
            times=data.times,
            study=study,
            reference=sampler,
            numeric=data.numeric,
            categorical=data.label_rules,
            random_state=seed,
            n_jobs=jobs if scheduler is None else -1,
            progress=progress,
            **shared,
        )

    flags = asdict(table)
    flags |= flags.pop("file") | {"methods": ",".join(result.methods), "hidden": hidden}
    defaults = signature(compare).parameters
    flags |= {k: v for k, v in shared.items() if k == "splits" or v != defaults[k].default}
    # The report is for sharing, so it names files without their directories.
    command = ["errbar", "compare", *([file.name] if file else [])]
    command += _format_flags(
        flags | {"reference_sampler": result.settings["reference"], "seed": seed}
    )
    command += ["--out", out.name] if out else ["--study"] * study
    result.settings.update(data=Path(data.name).name, target=list(data.target_names))
    result.settings["command"] = shlex.join(command)
    try:
        for path, write in ((json, result.to_json), (out, result.to_html)):
            if path is not None:
                write(path)
                logger.info("Wrote %s.", path)
    finally:  # Print after writing, so a full disk loses no scores and a closed pipe no files.
        terminal.print_results(result, Console(highlight=False))
    return 0 if result.failures.empty else 1


def _label_targets(data: "Dataset") -> Any:
    """Return regression targets as a data frame, so that messages can name them."""
    import pandas as pd

    is_regression = data.task == "regression"
    return pd.DataFrame(data.target, columns=data.target_names) if is_regression else data.target


def _format_flags(flags: dict[str, Any]) -> Iterator[str]:
    """Yield the arguments that set `flags`. A list repeats its flag, and None omits it."""
    for name, values in flags.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if value is not None:
                yield from [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


def _load_diabetes(table: options.TableOptions) -> "Dataset":
    """Load the data of Efron et al. (2004), from scikit-learn's unscaled copy."""
    with chdir(Path(__file__).parent.parent / "evaluation"):  # The summary then omits the path.
        return replace(table, target=table.target or ["progression"]).load("diabetes.csv")


@contextmanager
def _track_progress() -> Iterator["ProgressCallback"]:
    """Yield a callback that draws a bar on a terminal, and otherwise logs up to 10 lines."""
    from rich import progress as rich
    from rich.console import Console

    from errbar.evaluation.reference import REFERENCE_LABEL

    console = Console(stderr=True)
    label = rich.TextColumn("{task.description}", markup=False)
    columns = (
        "Fitting",
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeElapsedColumn(),
        label,
    )
    bar = rich.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=None)

    def report_progress(done: int, total: int, method: str) -> None:
        bar.update(task, completed=done, total=total, description=method)
        line_index, previous_index = (n * PROGRESS_LINE_COUNT // total for n in (done, done - 1))
        if bar.disable and method == REFERENCE_LABEL:
            logger.info("Fitted %d of %d (%s).", done, total, method)
        elif bar.disable and done and line_index > previous_index:
            logger.info("Fitted %d of %d.", done, total)

    with nullcontext() if bar.disable else bar:
        yield report_progress
