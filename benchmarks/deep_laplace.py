"""Laplace on deep classifiers, as multiples of a plain training epoch and a plain forward pass.

    python benchmarks/deep_laplace.py
    python benchmarks/deep_laplace.py --device cuda --tasks resnet18,bert-lora
    python benchmarks/deep_laplace.py --tasks distilgpt2

On the CPU it uses one thread and CPU time. The laplace-torch rows appear if that is installed.
distilgpt2 is downloaded from Hugging Face.
"""

import single_thread  # noqa: F401

# isort: split
import copy
import logging
import resource
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pydoc_data.topics import topics

import harness
import numpy as np
import torch
from deep_models import Task, build_task, predict_plainly, time_on_device, train_plainly
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import errbar.torch as ebt

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)

PEER_PREDICTED_ROW_COUNTS = {"all": 16, "last-layer": 1024}
"""The peer forms each row's dense Jacobian, so its time is extrapolated from this many rows."""
WARMUP_ROW_COUNT = 64
HEADER = ["", "weights", "fit, s", "fit, epochs", "prediction, s", "forward passes", "test NLL"]

Predict = Callable[[Tensor], np.ndarray]


def fit_errbar(task: Task, subset: str) -> Predict:
    posterior = ebt.fit(task.net, (task.x, task.y), subset=subset, random_state=0)
    return lambda x: posterior.predict_dist(x).probs


def fit_peer(task: Task, subset: str) -> Predict:
    """Fit laplace-torch with Kronecker factors of sampled Fisher gradients, and the probit link."""
    from laplace import Laplace

    net = copy.deepcopy(task.net)
    for layer in net.modules():  # The peer has Kronecker factors for no other layers.
        if type(layer) not in (torch.nn.Linear, torch.nn.Conv2d):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
    fitted = Laplace(
        net,
        "classification",
        subset.replace("-", "_"),
        "kron",
        backend_kwargs={"stochastic": True},
    )
    loader = DataLoader(TensorDataset(task.x, task.y), batch_size=None, sampler=split_rows(task))
    fitted.fit(loader)
    fitted.optimize_prior_precision(method="marglik", pred_type="glm", n_steps=30)
    batch_size = min(PEER_PREDICTED_ROW_COUNTS[subset], 256)
    return lambda x: (
        torch.cat([fitted(rows).detach() for rows in x.split(batch_size)]).cpu().numpy()
    )


def split_rows(task: Task) -> list[slice]:
    return [slice(start, start + 256) for start in range(0, len(task.y), 256)]


def compute_nll(probs: np.ndarray, y: Tensor) -> float:
    return float(-np.log(probs[np.arange(len(probs)), y[: len(probs)].cpu().numpy()]).mean())


def benchmark_task(task: Task, device: str, epoch_count: int, peer: bool) -> Iterator[list[str]]:
    def time_best(
        function: Callable[..., np.ndarray], *arguments: object
    ) -> tuple[np.ndarray, float]:
        runs = [time_on_device(device, function, *arguments) for _ in range(2)]
        return min(runs, key=lambda run: run[1])

    epoch = min(time_on_device(device, train_plainly, task, 1)[1] for _ in range(epoch_count))
    probs, forward = time_best(predict_plainly, task)
    nll = compute_nll(np.asarray(probs), task.y_test)
    yield ["plain PyTorch", "", f"{epoch:.2f}", "1", f"{forward:.3f}", "1", f"{nll:.3f}"]
    libraries = {"errbar": fit_errbar} | ({"laplace-torch": fit_peer} if peer else {})
    warmup = task._replace(x=task.x[:WARMUP_ROW_COUNT], y=task.y[:WARMUP_ROW_COUNT])
    for library, fit in libraries.items():
        fit_errbar(warmup, "last-layer")(warmup.x)
        for subset in ("last-layer", "all"):
            count = None if library == "errbar" else PEER_PREDICTED_ROW_COUNTS[subset]
            try:
                predict, fit_seconds = time_on_device(device, fit, task, subset)
                probs, seconds = time_best(predict, task.x_test[:count])
            except Exception as error:
                if library == "errbar":
                    raise
                yield [library, subset, f"fails: {type(error).__name__}: {error}"[:90], *[""] * 4]
                continue
            seconds *= len(task.x_test) / len(probs)
            times = fit_seconds, fit_seconds / epoch, seconds, seconds / forward
            is_complete = len(probs) == len(task.y_test)
            score = f"{compute_nll(probs, task.y_test):.3f}" if is_complete else ""
            yield [library, subset, *map(format, times, (".2f", ".2f", ".3f", ".1f")), score]


def benchmark_language_model(device: str, row_count: int) -> Iterator[list[str]]:
    """Fit last-layer Laplace to distilgpt2 on rows of 125 tokens of Python's documentation."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(" ".join(topics.values()).split()))
    tokens = torch.tensor(tokens["input_ids"][: 125 * row_count], device=device).view(-1, 125)

    @torch.no_grad()
    def run_forward() -> None:
        for rows in tokens.split(4):
            model(rows)

    forward = time_on_device(device, run_forward)[1]
    fit = partial(ebt.fit, model, (tokens, tokens), subset="last-layer", random_state=0)
    seconds = time_on_device(device, fit)[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    yield [
        f"{tokens.numel():,}",
        f"{forward:.1f}",
        f"{seconds:.1f}",
        f"{seconds / forward:.1f}",
        f"{peak:.1f}",
    ]


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tasks", default="cnn,transformer")
    parser.add_argument("--rows", type=int, help="the training rows (default: set by the task)")
    parser.add_argument("--epochs", type=int, default=5, help="the epochs before the fit")
    parser.add_argument("--no-peer", action="store_true", help="skip laplace-torch")
    options = parser.parse_args()
    device, peer = options.device, not options.no_peer and find_spec("laplace") is not None
    hardware = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{hardware}, PyTorch {torch.__version__}")
    for name in options.tasks.split(","):
        if name == "distilgpt2":
            header = ["tokens", "forward pass, s", "fit, s", "forward passes", "peak memory, GB"]
            rows = benchmark_language_model(device, options.rows or 80)
            harness.print_table("distilgpt2, last layer", header, rows)
            continue
        task = build_task(name, device, options.rows)
        title = f"{name}: {len(task.y):,} training rows, {len(task.y_test):,} test rows"
        harness.print_table(title, HEADER, benchmark_task(task, device, options.epochs, peer))


if __name__ == "__main__":
    harness.run_main(main)
