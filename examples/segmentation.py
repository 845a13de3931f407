"""An uncertainty map for a segmentation network, from Laplace over all of its weights.

    python examples/segmentation.py

The network learns to label discs and squares in 48 noisy synthetic images. The script writes the
maps of four test images to segmentation.png.
"""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn

import errbar.torch as ebt
from errbar import scores

SIZE, IGNORE_INDEX = 24, 255


def generate_images(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return images (count, 1, SIZE, SIZE), and labels: 0 background, 1 disc, 2 square."""
    grid = torch.stack(torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij"))
    labels = torch.zeros(count, SIZE, SIZE, dtype=torch.long)
    for label, norm in ((1, 2), (2, torch.inf)):
        centers, radii = (
            4 + (SIZE - 8) * torch.rand(count, 2, 1, 1),
            3 + 2 * torch.rand(count, 1, 1),
        )
        labels[torch.linalg.vector_norm(grid - centers, norm, dim=1) < radii] = label
    intensities = torch.tensor([0.0, 1.0, 1.4])[labels]
    return (intensities + 0.5 * torch.randn(labels.shape))[:, None], labels


def build_network() -> nn.Module:
    layers = []
    for input_width, dilation in ((1, 1), (16, 2), (16, 4), (16, 1)):
        layers += [nn.Conv2d(input_width, 16, 3, padding="same", dilation=dilation), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(16, 3, 1))


def train_network(net: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer = torch.optim.Adam(net.parameters(), 5e-3)
    for _ in range(800):
        rows = torch.randint(len(x), (8,))
        optimizer.zero_grad()
        F.cross_entropy(net(x[rows]), y[rows], ignore_index=IGNORE_INDEX).backward()
        optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    (x, y), (x_test, y_test) = generate_images(48), generate_images(64)
    y[:, :2] = IGNORE_INDEX  # Pixels without an annotation.
    net = build_network()
    train_network(net, x, y)

    posterior = ebt.fit(net, (x, y), ignore_index=IGNORE_INDEX, random_state=0)
    dist = posterior.predict_dist(x_test)  # dist.epistemic has the shape (images, SIZE, SIZE).

    with torch.no_grad():
        logits = net(x_test)
    plain_entropy = torch.distributions.Categorical(logits=logits.movedim(1, -1)).entropy()
    print("| | NLL per pixel | AUROC of the entropy for wrong pixels |\n|---|---|---|")
    for name, nll, entropy, labels in (
        ("Plain network", F.cross_entropy(logits, y_test), plain_entropy, logits.argmax(1).numpy()),
        ("Laplace", scores.nll(dist, y_test), dist.entropy, dist.label),
    ):
        auroc = roc_auc_score((labels != y_test.numpy()).flatten(), entropy.flatten())
        print(f"| {name} | {nll:.3f} | {auroc:.3f} |")

    maps = {
        "input": x_test[:, 0].numpy(),
        "predicted class": dist.label,
        "aleatoric": dist.aleatoric,
        "epistemic": dist.epistemic,
    }
    figure, axes = plt.subplots(4, len(maps), figsize=(8, 8), layout="constrained")
    for column, (title, values) in zip(axes.T, maps.items(), strict=True):
        column[0].set_title(title)
        for axis, image in zip(column, values[:4], strict=True):
            axis.imshow(image, vmin=values[:4].min(), vmax=values[:4].max())
            axis.set_axis_off()
    figure.savefig("segmentation.png")


if __name__ == "__main__":
    main()
