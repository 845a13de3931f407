"""A trial, the unit of parallel work: one fit of one candidate on one split, and its result."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from errbar import scores
from errbar.errors import ErrbarError
from errbar.evaluation import binning, diagnostics
from errbar.evaluation.candidates import Candidate
from errbar.evaluation.fidelity import RegionSummary
from errbar.evaluation.ood_regions import OodRegion
from errbar.evaluation.predictors import EncodedInputs, Predictor
from errbar.evaluation.problem import Problem, select_rows
from errbar.evaluation.timing import read_clock
from errbar.predictive.base import Predictive
from errbar.predictive.classification import ClassificationPredictive
from errbar.tabular.splits import Split

# These limits keep the experiments' cost from growing with the table faster than that of the fits.
MAX_EVALUATED_ROW_COUNT = 400
MAX_EVALUATED_OUTPUT_COUNT = 2000  # rows × classes
MAX_TRAIN_SUBSET_ROW_COUNT = 4000
MAX_TRAIN_SUBSET_CELL_COUNT = 10_000_000

logger = logging.getLogger(__name__)


@dataclass
class TrialResult:
    """The records of one trial.

    Attributes:
        label: The candidate's label.
        split_index: The index of the split.
        tables: The records of each table of `Results`, by name. Empty by default.
        transfer_direction: The baseline's FGSM direction on the evaluated rows. Default None.
        summaries: The predictions of a fidelity trial, by region. Empty by default.
        has_atoms: Whether the scored distribution has point masses. Default False.
    """

    label: str
    split_index: int
    tables: dict[str, list[diagnostics.Record]] = field(default_factory=dict)
    transfer_direction: np.ndarray | None = None
    summaries: dict[str, RegionSummary] = field(default_factory=dict)
    has_atoms: bool = False

    def add_records(self, table: str, *records: diagnostics.Record) -> None:
        """Append `records` to `table`, each prefixed with the columns `method` and `split`."""
        keys = {"method": self.label, "split": self.split_index}
        self.tables.setdefault(table, []).extend(keys | record for record in records)

    def record_skip(self, stage: str, requirement: str = "posterior samples") -> None:
        """Record that `stage` does not run, because the candidate lacks `requirement`."""
        self.add_records("skipped", {"stage": stage, "requires": requirement})

    @contextmanager
    def record_failure(self, stage: str) -> Iterator[None]:
        """Record an exception in the block as a failure of `stage`, instead of raising it."""
        try:
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                yield
        except Exception as error:
            logger.debug("%s failed in %s", self.label, stage, exc_info=True)
            prefix = "" if isinstance(error, ErrbarError) else f"{type(error).__name__}: "
            message = prefix + " ".join(str(error).split())
            self.add_records("failures", {"stage": stage, "error": message})


@dataclass(frozen=True, eq=False)
class Trial:
    """The specification of one fit, with the row subsets and scoring that its experiments share.

    Attributes:
        problem: The data and the task.
        candidate: What is fitted.
        split_index: The index of `split`.
        split: The training and test row indices.
        seed: The only source of randomness, so every candidate gets the same subsets and noise.
        member_count: The number of posterior samples to score; None scores the posterior itself.
        is_study: Whether the experiments run after scoring.
        is_baseline: Whether the transfer attack is computed against this fit. Default False.
        region: An OOD region to exclude from training; only its detection is then measured.
            Default None.
        transfer_direction: The baseline's `TrialResult.transfer_direction`. Default None.
        fidelity_regions: The regions that a fidelity trial excludes from training. Default None:
            it is no fidelity trial.
        is_reference: Whether the candidate is the reference sampler. Default False.
    """

    problem: Problem
    candidate: Candidate
    split_index: int
    split: Split
    seed: int
    member_count: int | None
    is_study: bool
    is_baseline: bool = False
    region: OodRegion | None = None
    transfer_direction: np.ndarray | None = None
    fidelity_regions: Sequence[OodRegion] | None = None
    is_reference: bool = False

    @cached_property
    def evaluated_rows(self) -> np.ndarray:
        """The indices of the test rows that the experiments use; fewer with many classes."""
        row_count = MAX_EVALUATED_OUTPUT_COUNT // self.problem.output_count
        row_count = np.clip(row_count, MAX_EVALUATED_ROW_COUNT // 10, MAX_EVALUATED_ROW_COUNT)
        return self.sample_rows(self.split.test, int(row_count))

    @cached_property
    def _brier_threshold(self) -> np.ndarray | None:
        is_regression = self.problem.task == "regression"
        return np.median(self.problem.y[self.split.train], axis=0) if is_regression else None

    @cached_property
    def _bin_edges(self) -> list[np.ndarray]:
        y = self.problem.y[self.split.train]
        return list(map(binning.compute_bin_edges, y.reshape(len(y), -1).T))

    def bin_targets(self, rows: np.ndarray) -> binning.BinnedTargets:
        """Return the numeric targets of `rows` in the bins that the training rows define."""
        y, censoring = self.problem.y[rows], self.problem.get_censoring(rows)
        return binning.BinnedTargets.from_edges(self._bin_edges, y, censoring)

    def create_rng(self, stream: str) -> np.random.Generator:
        """Return a generator that depends only on `seed` and the name `stream`."""
        return np.random.default_rng([self.seed, *stream.encode()])

    def sample_rows(self, rows: np.ndarray, max_count: int) -> np.ndarray:
        """Return a sorted random subset of at most `max_count` of the indices `rows`."""
        count = min(max_count, len(rows))
        return np.sort(self.create_rng("rows").choice(rows, count, replace=False))

    def encode_rows(self, predictor: Predictor, rows: np.ndarray) -> EncodedInputs:
        """Return the inputs at the indices `rows`, encoded by `predictor`."""
        return predictor.encode_inputs(select_rows(self.problem.X, rows))

    def encode_train_subset(self, predictor: Predictor, train: np.ndarray) -> EncodedInputs:
        """Return a bounded subset of the rows `train`, for input stds and nearest neighbors."""
        max_count = 2 + MAX_TRAIN_SUBSET_CELL_COUNT // self.problem.input_count
        rows = self.sample_rows(train, min(MAX_TRAIN_SUBSET_ROW_COUNT, max_count))
        return self.encode_rows(predictor, rows)

    def draw_members(self, fitted: Predictor) -> Predictor:
        """Return the predictor to score: `member_count` samples of `fitted`, or `fitted` itself."""
        count = self.member_count
        if count is None or not fitted.has_posterior:
            return fitted
        return fitted.draw_ensemble(count, self.create_rng("members"))

    def score(
        self, predictor: Predictor, inputs: EncodedInputs, rows: np.ndarray
    ) -> tuple[Predictive, diagnostics.Record]:
        """Predict `inputs`, and return the scores against the targets of `rows`, with `seconds`."""
        start_time, task = read_clock(), self.problem.task
        dist = predictor.predict(inputs)
        if isinstance(dist, ClassificationPredictive) != (task == "classification"):
            raise ErrbarError(f"The likelihood does not support {task}; set `task`.")
        if np.isnan(diagnostics.compute_total_uncertainty(dist)).any():
            raise ErrbarError("The predictive distribution contains NaN.")
        seconds, y = read_clock() - start_time, self.problem.y[rows]
        censoring = self.problem.get_censoring(rows)
        record = scores.score(dist, y, threshold=self._brier_threshold, censoring=censoring)
        if isinstance(dist, diagnostics.RealPredictive):
            record |= binning.add_prefix(self.bin_targets(rows).compute_scores(dist))
        return dist, record | {"seconds": seconds}

    def compute_coverage(self, dist: Predictive, rows: np.ndarray) -> float:
        """Return the 90% coverage of the targets of `rows` by their distribution `dist`."""
        y, censoring = self.problem.y[rows], self.problem.get_censoring(rows)
        if censoring is None:
            return float(scores.coverage(dist, y))
        return scores.score(dist, y, censoring=censoring)["coverage"]

    def score_subset(self, predictor: Predictor, inputs: EncodedInputs) -> diagnostics.Record:
        """Return the scores and mean `epistemic` of `inputs`, which encode `evaluated_rows`."""
        dist, record = self.score(predictor, inputs, self.evaluated_rows)
        if not predictor.has_posterior:
            return record | {"epistemic": np.nan}
        return record | {"epistemic": float(diagnostics.compute_epistemic_uncertainty(dist).mean())}
