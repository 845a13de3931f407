"""Deep classifiers with synthetic data, and the plain PyTorch loop that benchmarks compare with."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASS_COUNT = 10
LABEL_NOISE = 0.05


class Task(NamedTuple):
    """An untrained classifier with its rows, all on one device."""

    net: nn.Module
    x: Tensor
    y: Tensor
    x_test: Tensor
    y_test: Tensor
    batch_size: int
    learning_rate: float


class ResidualBlock(nn.Module):
    def __init__(self, input_width: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(input_width, width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(input_width, width, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def build_resnet(widths: tuple[int, ...], blocks_per_stage: int) -> nn.Module:
    """Return a residual network with a 3x3 stem; each stage after the first halves the image."""
    layers = [nn.Conv2d(3, widths[0], 3, 1, 1, bias=False), nn.BatchNorm2d(widths[0]), nn.ReLU()]
    input_width = widths[0]
    for width in widths:
        for _ in range(blocks_per_stage):
            layers.append(ResidualBlock(input_width, width, 1 if width == input_width else 2))
            input_width = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(input_width, CLASS_COUNT)
    return nn.Sequential(*layers, *head)


class TransformerClassifier(nn.Module):
    def __init__(self, vocabulary_size: int, length: int, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, CLASS_COUNT)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens) + self.positions).mean(1))


class BertWithLora(nn.Module):
    """A randomly initialized BERT-base with rank-8 adapters on its queries and values."""

    def __init__(self) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        bert = BertForSequenceClassification(BertConfig(num_labels=CLASS_COUNT))
        self.model = get_peft_model(bert, LoraConfig(task_type="SEQ_CLS", r=8))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens).logits


def generate_images(labels: Tensor, size: int) -> Tensor:
    """Return a smooth pattern for each class, shifted at random, plus noise."""
    patterns = F.interpolate(torch.randn(CLASS_COUNT, 3, 4, 4), size=size, mode="bilinear")
    shifted = torch.stack([patterns.roll(shift, -1) for shift in range(size)])
    images = shifted[torch.randint(size, labels.shape), labels]
    return images + 2.0 * torch.randn_like(images)


def generate_tokens(labels: Tensor, vocabulary_size: int, length: int) -> Tensor:
    """Return tokens from a unigram distribution for each class."""
    probs = (0.6 * torch.randn(CLASS_COUNT, vocabulary_size)).softmax(1)
    return torch.multinomial(probs[labels], length, replacement=True)


# The network, the inputs for given labels, the default row count, batch size and learning rate.
TASKS: dict[str, tuple[Callable[[], nn.Module], Callable[[Tensor], Tensor], int, int, float]] = {
    "cnn": (lambda: build_resnet((16, 32), 1), lambda y: generate_images(y, 16), 4096, 64, 3e-3),
    "transformer": (
        lambda: TransformerClassifier(100, 32),
        lambda y: generate_tokens(y, 100, 32),
        4096,
        64,
        1e-3,
    ),
    "resnet18": (
        lambda: build_resnet((64, 128, 256, 512), 2),
        lambda y: generate_images(y, 32),
        50_000,
        128,
        1e-3,
    ),
    "bert-lora": (BertWithLora, lambda y: generate_tokens(y, 100, 128), 8192, 32, 1e-3),
}


def build_task(name: str, device: str = "cpu", row_count: int | None = None) -> Task:
    """Return the seeded task `name`, with `row_count` training rows and a quarter as many more."""
    build_net, generate_inputs, default_row_count, batch_size, learning_rate = TASKS[name]
    torch.manual_seed(0)
    row_count = row_count or default_row_count
    labels = torch.randint(CLASS_COUNT, (row_count + row_count // 4,))
    x = generate_inputs(labels).to(device)
    is_noisy = torch.rand(labels.shape) < LABEL_NOISE
    y = torch.where(is_noisy, torch.randint_like(labels, CLASS_COUNT), labels).to(device)
    rows = x[:row_count], y[:row_count], x[row_count:], y[row_count:]
    return Task(build_net().to(device), *rows, batch_size, learning_rate)


def train_plainly(task: Task, epoch_count: int) -> None:
    """Train `task.net` in place with Adam, and leave it in evaluation mode."""
    parameters = [p for p in task.net.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(parameters, task.learning_rate)
    task.net.train()
    for _ in range(epoch_count):
        for rows in torch.randperm(len(task.y), device=task.y.device).split(task.batch_size):
            optimizer.zero_grad()
            F.cross_entropy(task.net(task.x[rows]), task.y[rows]).backward()
            optimizer.step()
    optimizer.zero_grad()
    task.net.eval()


@torch.no_grad()
def predict_plainly(task: Task, batch_size: int = 256) -> Tensor:
    """Return the class probabilities of the test rows, on the CPU."""
    return torch.cat([task.net(x).softmax(1) for x in task.x_test.split(batch_size)]).cpu()


def time_on_device(device: str, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return `function(*arguments)` and its seconds: CPU time, or wall time on an accelerator."""

    def read_clock() -> float:
        if device == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()

    start_time = read_clock()
    return function(*arguments), read_clock() - start_time
