"""Gaussian field priors, the elliptic tasks, the informed subspace, and the flow within it."""

import copy
import math

import numpy as np
import pytest
import skfem
import torch
from problems import create_line_task, create_trainer_from_task, train_with_few_validations
from scipy import sparse
from skfem.helpers import dot, grad
from torch.distributions import Gamma, MultivariateNormal, Normal

from sbi_cfmtr import (
    GaussianField,
    GaussianNoise,
    PoissonNoise,
    Task,
    check_observation,
    get_task,
    load_posterior,
    refine,
    sample_reference,
    to_arviz,
)
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.problem.derivatives import compute_derivatives
from sbi_cfmtr.problem.informed_subspace import compute_leading_subspace, informed_subspace


@pytest.mark.parametrize("seed", range(3))
def test_gaussian_field_matches_dense_normal(seed):
    root = sparse.random_array((30, 30), density=0.08, rng=seed)
    precision = root @ root.T + sparse.eye_array(30) / 3
    loc = torch.randn(30).double()
    field = copy.deepcopy(GaussianField(loc, precision))
    dense = MultivariateNormal(loc, precision_matrix=torch.from_numpy(precision.toarray()))
    columns = field.transform(torch.eye(30).double()) - loc
    assert torch.allclose(columns.T @ columns, dense.covariance_matrix)
    theta = field.sample((2, 3)).double().requires_grad_()
    assert torch.allclose(field.log_prob(theta), dense.log_prob(theta))
    assert torch.autograd.gradcheck(field.transform, theta[0, :1])
    assert torch.autograd.gradcheck(field.log_prob, theta[0, :1])


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1.0, 2], [2, 1]], "positive definite"),
        ([[0.0, 1], [1, 0]], "positive definite"),
        ([[1.0, -1], [-1, 1]], "singular"),
        ([[1.0, 0.5], [0, 1]], "symmetric"),
        ([[1.0, 0], [0, math.nan]], "finite"),
        ([[1.0, 0]], "square"),
    ],
)
def test_gaussian_field_rejects_invalid_precision(matrix, message):
    with pytest.raises(ValueError, match=message):
        GaussianField(0.0, np.array(matrix))


def test_linear_elliptic_model_matches_analytic_solution():
    task = get_task("elliptic_linear", num_nodes=257)
    sensors = torch.tensor([[0.0], [0.123], [0.7], [1.0]])
    source = (1 + math.pi**2) * (math.pi * task.nodes).sin()
    expected = (1 - sensors).sinh() / math.sinh(1) + (math.pi * sensors).sin()
    assert torch.allclose(task.forward(source.float(), sensors)[0], expected, atol=1e-4)


def test_nonlinear_elliptic_model_matches_skfem_and_passes_gradcheck():
    task = get_task("elliptic_nonlinear", num_nodes=81)
    theta = task.get_prior().sample((1,)).double()
    mesh = skfem.MeshQuad.init_tensor(*[np.linspace(0, 1, 9)] * 2)
    basis = skfem.Basis(mesh, skfem.ElementQuad1())
    kappa = np.exp(theta[0].numpy()[mesh.t].mean(0))[:, None]
    matrix = skfem.BilinearForm(lambda u, v, _: kappa * dot(grad(u), grad(v))).assemble(basis)
    dirichlet_dofs = basis.get_dofs(lambda x: np.isin(x[1], [0, 1]))
    u = skfem.solve(*skfem.condense(matrix, x=mesh.p[1].copy(), D=dirichlet_dofs))
    points = torch.rand(5, 2).double()
    assert np.allclose(task.forward(theta, points)[0, :, 0], basis.probes(points.T.numpy()) @ u)
    assert torch.autograd.gradcheck(lambda t: task.forward(t, points), theta.requires_grad_())
    with pytest.raises(ValueError, match="between 0 and 1"):
        task.forward(theta, points + 1)


def test_informed_subspace_eigenvalues_are_mesh_independent():
    for num_nodes in (257, 1025):
        subspace = informed_subspace(get_task("elliptic_linear", num_nodes=num_nodes), 0.1)
        assert subspace.eigenvalues.tolist() == pytest.approx([1149, 38, 3.5, 0.6, 0.15], rel=0.02)
        assert 0.047 / 2 < subspace.kl_bound < 0.047


def test_randomized_eigenpairs_match_dense_eigenpairs():
    rows = torch.randn(50, 4, 300) * 0.85 ** torch.arange(300.0)
    values, vectors = torch.linalg.eigh((rows.mT @ rows).mean(0).double())
    subspace = compute_leading_subspace(rows, 1e-3, stream=RandomStream(None))
    assert subspace.rank == (values > 1e-3).sum() > 16
    assert torch.allclose(subspace.eigenvalues, values.flip(0)[: subspace.rank], rtol=1e-4)
    assert subspace.kl_bound == pytest.approx(float(values[: -subspace.rank].sum()) / 2, rel=1e-3)
    assert abs(subspace.basis[:, 0] @ vectors[:, -1]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("noise", "information"),
    [
        (PoissonNoise(), [[40, 0], [0, 0]]),
        (GaussianNoise(lambda theta: theta[:, 1].exp()), [[40, 0], [0, 80]]),
    ],
)
def test_random_probes_estimate_fisher_information(noise, information):
    def predict_rate(theta, design):
        return theta[:, :1].exp().expand(-1, design.shape[1])

    task = Task(Normal(torch.zeros(2), 1.0), predict_rate, None, noise, num_rows=40)
    z = torch.zeros(400, 2).double()
    rows = compute_derivatives(task, z, torch.empty(40, 0), None, 8, RandomStream(None)).rows
    expected = torch.tensor(information).float()
    assert torch.allclose((rows.mT @ rows).mean(0), expected, rtol=0.1, atol=0.1)


def assert_has_moments(draws, mean, variance, tolerance):
    assert (draws.mean(0) - mean).norm() < tolerance * variance.sum().sqrt()
    assert (draws.var(0) - variance).norm() < tolerance * variance.norm()


@pytest.fixture(scope="module")
def field_task():
    return get_task(
        "elliptic_linear", num_nodes=300, sensors="random", num_rows=(5, 15), noise_sd=0.05
    )


@pytest.fixture(scope="module")
def field_posterior(field_task):
    inference = create_trainer_from_task(field_task, 4000, subspace=True, seed=0)
    return inference.build_posterior(train_with_few_validations(inference, steps=300, seed=0))


def test_saved_subspace_flow_matches_exact_field_moments(field_task, field_posterior):
    x_o = field_task.get_observation(5)
    field_posterior.save("model")
    loaded = load_posterior("model")
    draws = loaded.sample((4000,), x_o, seed=0)
    assert torch.allclose(draws, field_posterior.sample((4000,), x_o, seed=0), atol=1e-2)
    mean, variance = field_task.exact_moments(x_o)
    assert_has_moments(draws, mean, variance, 0.2)
    assert (loaded.map(x_o)[0] - mean).norm() < 0.3 * variance.sum().sqrt()
    assert loaded.subspace.kl_bound == field_posterior.subspace.kl_bound < 0.02
    assert check_observation(loaded, field_task, x_o, 19, seed=0).p_value > 0.05


def test_subspace_flow_density_and_exact_samplers_agree_on_field(field_task, field_posterior):
    x_o = field_task.get_observation(5)
    exact = refine(field_posterior, field_task, x_o, 1000)
    reference = sample_reference(field_task, x_o, 1000)
    theta = exact.samples
    log_joint = field_task.log_likelihood(theta, x_o) + field_task.get_prior().log_prob(theta)
    log_ratio = log_joint - reference.log_evidence - field_posterior.log_prob(theta, x_o)
    assert -0.05 < log_ratio.mean() < 0.2
    assert exact.log_evidence == pytest.approx(reference.log_evidence, abs=0.1)
    for result in (exact, reference):
        assert_has_moments(result.samples, *field_task.exact_moments(x_o), 0.12)
    assert to_arviz(exact).posterior["theta"].shape == (4, 250, 300)


def test_from_task_validates_subspace_argument(field_task):
    with pytest.raises(ValueError, match="subspace=True"):
        create_trainer_from_task(field_task, 100)
    for invalid_size in (0, -0.1, 1000, "auto"):
        with pytest.raises(ValueError, match="subspace must be"):
            create_trainer_from_task(field_task, 100, subspace=invalid_size)
    with pytest.raises(ValueError, match="differentiate"):
        create_trainer_from_task(
            create_line_task(lambda theta, t: theta.numpy()[:, :1] + t[..., 0].numpy()),
            100,
            subspace=1,
        )
    gamma_task = Task(
        Gamma(2.0, 1.0), lambda theta, design: theta, None, GaussianNoise(1.0), num_rows=1
    )
    with pytest.raises(ValueError, match="standard normal"):
        create_trainer_from_task(gamma_task, 100, subspace=1)
