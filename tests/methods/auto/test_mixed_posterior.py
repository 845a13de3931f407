import numpy as np
import pytest

import errbar


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_every_member_is_sampled_exported_and_saved(task, tmp_path):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=130), rng.lognormal(3, 1.5, 130)])
    y = x[:, 0] + np.log(x[:, 1]) / 9 + rng.normal(size=130)
    is_regression = task == "regression"
    estimator = errbar.BayesianRegressor if is_regression else errbar.BayesianClassifier
    model = estimator("auto:effort=0.1", random_state=0).fit(x, y if is_regression else y > 0)
    network, ensemble = model.posterior_.network, model.sample_networks(120)
    assert len(network.layers) == 3
    assert len(network.members) == (7 if is_regression else 5)
    for _, samples in network.iter_members(ensemble.thetas):
        sampled = ensemble[int(np.arange(120)[samples][0])]
        outputs = sampled.to_torch()(torch.tensor(sampled.torch_inputs(x))).detach()
        if is_regression:
            np.testing.assert_allclose(outputs[:, 0], sampled.predict(x), atol=2e-3)
        else:
            np.testing.assert_allclose(outputs.softmax(-1), sampled.predict_proba(x), atol=1e-3)
    model.save(tmp_path / "model.safetensors")
    loaded, targets = errbar.load(tmp_path / "model.safetensors"), model.predict(x)
    assert np.array_equal(*(each.predict_dist(x).log_prob(targets) for each in (model, loaded)))
