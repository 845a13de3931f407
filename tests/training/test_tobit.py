import numpy as np
from scipy import optimize, stats

from errbar.training.tobit import fit_tobit


def test_tobit_matches_direct_maximization_of_the_likelihood():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 1))
    latent = 0.7 * x[:, 0] + 0.6 * rng.normal(size=2000)
    y = latent.clip(-0.3, 1)
    codes = np.sign(latent - y)

    def compute_loss(parameters):
        dist = stats.norm(parameters[0] * x[:, 0] + parameters[1], np.exp(parameters[2]))
        return -np.choose(
            codes.astype(int) + 1, [dist.logcdf(y), dist.logpdf(y), dist.logsf(y)]
        ).sum()

    slope, intercept, log_std = optimize.minimize(compute_loss, np.zeros(3)).x
    mean, std = fit_tobit(x, y, codes, np.ones(2000))
    np.testing.assert_allclose(mean, slope * x[:, 0] + intercept, atol=5e-3)
    np.testing.assert_allclose(std, np.exp(log_std), rtol=2e-3)
