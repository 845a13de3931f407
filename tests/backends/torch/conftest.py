import numpy as np
import pytest


@pytest.fixture(autouse=True)
def seed():
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture(scope="session")
def build_network():
    """A function that wraps a module in a `ModuleNetwork` with identity scaling."""
    from errbar.backends.torch.network import ModuleNetwork
    from errbar.backends.torch.runner import ModuleRunner
    from errbar.backends.torch.scaling import ModuleScaling
    from errbar.backends.torch.tracing.layout import trace_layout

    def build_network(module, x, subset="all"):
        runner = ModuleRunner(module)
        layout = trace_layout(runner, [x], subset)
        scaling = ModuleScaling(np.zeros(layout.output_count), np.ones(layout.output_count))
        return ModuleNetwork(runner, layout, scaling)

    return build_network
