import pytest


@pytest.fixture(autouse=True)
def seed():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture(scope="session")
def generate_images():
    """A function that returns noise images, labeled by the sign of the top half's sum."""
    torch = pytest.importorskip("torch")

    def generate_images(count):
        x = torch.randn(count, 1, 6, 6)
        return x, (x[:, 0, :3].sum((1, 2)) > 0).long()

    return generate_images


@pytest.fixture(scope="session")
def train_module():
    """A function that trains a module with full-batch Adam."""
    torch = pytest.importorskip("torch")

    def train_module(net, x, y, loss, step_count=200, learning_rate=0.02):
        optimizer = torch.optim.Adam(net.parameters(), learning_rate, weight_decay=1e-4)
        for _ in range(step_count):
            optimizer.zero_grad()
            loss(net(x), y).backward()
            optimizer.step()
        return net

    return train_module
