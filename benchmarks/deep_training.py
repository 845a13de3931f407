"""The time and test NLL of errbar's training methods, against a plain PyTorch loop.

    python benchmarks/deep_training.py                  # a residual CNN and a transformer
    python benchmarks/deep_training.py --quick          # a quarter of the rows
    python benchmarks/deep_training.py --device cuda    # ResNet-18, and BERT-base with LoRA

Every fit has the plain loop's epochs and batch size, and `langevin` one chain. Its time includes
tracing, tuning and the batch norm statistics of its samples. The plain loop runs before and after
the methods, and the ratios use its mean time. `ivon-opt` is timed if it is installed.
`--methods vmap` measures whether batching four members would pay.
"""

import argparse
import copy
import gc
import math
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F
from deep_models import TASKS, Task, build_task, predict_plainly, time_on_device, train_plainly
from torch.nn.attention import SDPBackend, sdpa_kernel

import errbar.torch as ebt

METHODS = ("map", "pvi", "langevin:chains=1", "swag", "ivon")
EPOCH_COUNTS = {"cnn": 10, "transformer": 10, "resnet18": 5, "bert-lora": 2}
TEST_ROW_COUNT = 512
PEER_DRAW_COUNT = 64
MEMBER_COUNT = 4


def compute_nll(probs: np.ndarray, task: Task) -> float:
    labels = task.y_test.numpy(force=True)
    return float(-np.log(probs[np.arange(len(labels)), labels]).mean())


def copy_task(task: Task) -> Task:
    return task._replace(net=copy.deepcopy(task.net))


def run_plain_loop(task: Task, epoch_count: int, device: str) -> tuple[float, float]:
    """Return the seconds and the test NLL of Adam."""
    task = copy_task(task)
    seconds = time_on_device(device, train_plainly, task, epoch_count)[1]
    return seconds, compute_nll(predict_plainly(task).numpy(), task)


def run_errbar(task: Task, epoch_count: int, device: str, method: str) -> tuple[float, float]:
    """Return the seconds and the test NLL of `method`."""
    method += f":epochs={epoch_count}:batch_size={task.batch_size}"
    posterior, seconds = time_on_device(
        device, lambda: ebt.fit(task.net, (task.x, task.y), method, random_state=0)
    )
    return seconds, compute_nll(posterior.predict_dist(task.x_test).probs, task)


def run_ivon_opt(task: Task, epoch_count: int, device: str) -> tuple[float, float]:
    """Return the seconds and the test NLL of the authors' IVON, with the rate of their README."""
    import ivon

    task, row_count = copy_task(task), len(task.y)
    parameters = [p for p in task.net.train().parameters() if p.requires_grad]
    optimizer = ivon.IVON(parameters, lr=0.1, ess=row_count)
    step_count = epoch_count * math.ceil(row_count / task.batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)

    def train_network() -> None:
        for _ in range(epoch_count):
            for rows in torch.randperm(row_count, device=device).split(task.batch_size):
                with optimizer.sampled_params(train=True):
                    optimizer.zero_grad()
                    F.cross_entropy(task.net(task.x[rows]), task.y[rows]).backward()
                optimizer.step()
                schedule.step()

    seconds, probs = time_on_device(device, train_network)[1], []
    task.net.eval()
    for _ in range(PEER_DRAW_COUNT):
        with optimizer.sampled_params():
            probs.append(predict_plainly(task).numpy())
    return seconds, compute_nll(np.mean(probs, axis=0), task)


def run_vmapped_members(task: Task, epoch_count: int, device: str) -> tuple[float, float]:
    """Return the seconds per member of a plain loop over stacked copies; there is no NLL."""
    net, row_count = copy.deepcopy(task.net).train(), len(task.y)
    parameters, buffers = torch.func.stack_module_state([net] * MEMBER_COUNT)
    optimizer = torch.optim.Adam(parameters.values(), task.learning_rate)

    def compute_loss(tensors: dict[str, torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(torch.func.functional_call(net, tensors, task.x[rows]), task.y[rows])

    def train_members() -> None:
        for _ in range(epoch_count):
            orders = torch.rand(MEMBER_COUNT, row_count, device=device).argsort(1)
            for rows in orders.split(task.batch_size, 1):
                optimizer.zero_grad()
                with sdpa_kernel(SDPBackend.MATH):
                    torch.vmap(compute_loss)(parameters | buffers, rows).sum().backward()
                optimizer.step()

    return time_on_device(device, train_members)[1] / MEMBER_COUNT, math.nan


def run_task(task: Task, epoch_count: int, device: str, methods: list[str]) -> None:
    """Print a line for each of `methods`."""
    # Imports and the selection of kernels happen once in a process, so they are not timed.
    row_count = 2 * task.batch_size
    small = task._replace(x=task.x[:row_count], y=task.y[:row_count])
    train_plainly(copy_task(small), 1)
    ebt.fit(task.net, (small.x, small.y), f"map:epochs=1:batch_size={task.batch_size}")

    first_seconds, plain_nll = run_plain_loop(task, epoch_count, device)
    results, other_runners = {}, {"ivon-opt": run_ivon_opt, "vmap": run_vmapped_members}
    for method in methods:
        gc.collect()
        run_method = other_runners.get(method, partial(run_errbar, method=method))
        results[method] = run_method(task, epoch_count, device)
    last_seconds = run_plain_loop(task, epoch_count, device)[0]
    plain_seconds = (first_seconds + last_seconds) / 2
    print(f"  the plain loop took {first_seconds:.2f} s and {last_seconds:.2f} s")
    for name, (seconds, nll) in {"plain loop": (plain_seconds, plain_nll), **results}.items():
        ratio = seconds / plain_seconds
        print(f"  {name:20} {seconds:7.2f} s  ratio {ratio:5.2f}  NLL {nll:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="by default from the device")
    parser.add_argument("--methods", nargs="+", help=f"by default {' '.join(METHODS)} ivon-opt")
    parser.add_argument("--epochs", type=int, help=f"by default {EPOCH_COUNTS}")
    parser.add_argument("--quick", action="store_true", help="use a quarter of the rows")
    options = parser.parse_args()
    is_cpu = options.device == "cpu"
    if is_cpu:
        torch.set_num_threads(1)
    methods = options.methods or [*METHODS, *["ivon-opt"] * (find_spec("ivon") is not None)]
    for name in options.tasks or (("cnn", "transformer") if is_cpu else ("resnet18", "bert-lora")):
        task = build_task(name, options.device, TASKS[name][2] // (4 if options.quick else 1))
        test_rows = slice(TEST_ROW_COUNT)
        task = task._replace(x_test=task.x_test[test_rows], y_test=task.y_test[test_rows])
        epoch_count = options.epochs or EPOCH_COUNTS[name]
        print(f"{name}: {len(task.y):,} rows, {epoch_count} epochs, {options.device}", flush=True)
        run_task(task, epoch_count, options.device, methods)


if __name__ == "__main__":
    main()
