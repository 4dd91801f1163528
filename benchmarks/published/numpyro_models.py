"""NumPyro implementations of the benchmark models. Each takes the data of its Stan program."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.nn import logsumexp
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints


def _sample_flat_prior(name, support=constraints.real):
    return sample(name, dist.ImproperUniform(support, (), ()))


def _sample_vague_sd(name):
    return sample(name, dist.Gamma(0.001, 0.001)) ** -0.5


def define_gp_poisson(N, x, k):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * jnp.eye(N)
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ sample("z", dist.Normal().expand([N])))
    sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def define_hmm(N, y):
    transition = sample("transition", dist.Dirichlet(jnp.ones((2, 2))))
    mu = sample("mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    factor("prior", dist.Normal(jnp.array([3.0, 10.0])).log_prob(mu).sum())
    log_emission, log_transition = dist.Normal(mu).log_prob(y[:, None]), jnp.log(transition)

    def update_forward(log_alpha, step_log_emission):
        return logsumexp(log_alpha[:, None] + log_transition, axis=0) + step_log_emission, None

    factor("y", logsumexp(lax.scan(update_forward, log_emission[0], log_emission[1:])[0]))


def define_garch11(N, y):
    mu, alpha0 = _sample_flat_prior("mu"), _sample_flat_prior("alpha0", constraints.positive)
    alpha1 = sample("alpha1", dist.Beta(1, 2))
    beta1 = deterministic("beta1", (1 - alpha1) * sample("part", dist.Uniform()))

    def update_variance(previous_variance, innovation):
        return innovation + beta1 * previous_variance, previous_variance

    _, variance = lax.scan(update_variance, 0.25, alpha0 + alpha1 * (y - mu) ** 2)
    sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)


def define_diamonds(N, K, Q, R_inverse, log_price):
    intercept = sample("intercept", dist.StudentT(3, 8, 10))
    theta = sample("theta", dist.ImproperUniform(constraints.real, (), (K,)))
    factor("prior", dist.Normal().log_prob(deterministic("b", R_inverse @ theta)).sum())
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("log_price", dist.Normal(intercept + Q @ theta, sigma), obs=log_price)


def define_bugs_seeds(N, variety, extract, sown, germinated):
    a0, a1, a2, a12 = (sample(f"alpha{suffix}", dist.Normal(0, 1000)) for suffix in (0, 1, 2, 12))
    b = sample("sigma", dist.Uniform(0, 10)) * sample("z", dist.Normal().expand([N]))
    logits = a0 + a1 * variety + a2 * extract + a12 * variety * extract + b
    sample("germinated", dist.Binomial(sown, logits=logits), obs=germinated)


def define_bugs_rats(N, R, rat, age, weight):
    """Define the centred parameterisation, since five observations identify each rat's parameters."""
    mean_size, mean_growth = (sample(name, dist.Normal(0, 1000)) for name in ("mean_size", "mean_growth"))
    size = sample("size22", dist.Normal(mean_size, _sample_vague_sd("size_precision")).expand([R]))
    growth = sample("growth", dist.Normal(mean_growth, _sample_vague_sd("growth_precision")).expand([R]))
    sigma = deterministic("sigma", _sample_vague_sd("precision"))
    deterministic("birth_weight", mean_size - 22 * mean_growth)
    sample("weight", dist.Normal(size[rat - 1] + growth[rat - 1] * (age - 22), sigma), obs=weight)


def define_hogg_covariances(N, x, y, sigma_x, sigma_y, rho_xy):
    """Define the regression with the true x values marginalised."""
    intercept, slope = _sample_flat_prior("intercept"), _sample_flat_prior("slope")
    variance = sigma_y**2 + (slope * sigma_x) ** 2 - 2 * slope * rho_xy * sigma_x * sigma_y
    sample("y", dist.Normal(intercept + slope * x, jnp.sqrt(variance)), obs=y)


def define_bugs_eyes(N, wavelength, kind):
    """Define the mixture. `kind` is 0 where missing; the offset initialises chains near the data."""
    weights = sample("share", dist.Dirichlet(jnp.ones(2)))
    min_wavelength = wavelength.min()
    lambda1 = deterministic("lambda1", min_wavelength + sample("shifted", dist.Normal(-min_wavelength, 1000)))
    mean_difference = _sample_flat_prior("gap", constraints.positive)
    factor("gap_prior", jnp.where(mean_difference < 1000, 0, -jnp.inf))
    means = jnp.stack([lambda1, deterministic("lambda2", lambda1 + mean_difference)])
    sigma = deterministic("sigma", _sample_vague_sd("precision"))
    log_joint = jnp.log(weights) + dist.Normal(means, sigma).log_prob(wavelength[:, None])
    component_mask = (kind[:, None] == 0) | (kind[:, None] == jnp.array([1, 2]))
    factor("wavelength", logsumexp(log_joint, axis=1, where=component_mask).sum())
