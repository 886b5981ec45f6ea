"""The interface that all posterior types share, on one problem with a closed-form posterior."""

import copy
import pickle

import pandas as pd
import pytest
import torch
from problems import PRIOR, assert_close_to, compute_line_posterior, create_line_task
from torch.testing import assert_close

from sbi_cfmtr import refine, transport
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.posteriors.base import PosteriorResult, ProposalSource

X_O = torch.tensor([[-0.8, 0.1], [-0.1, 0.7], [0.4, 0.6], [0.9, 1.4]])
EXACT = compute_line_posterior(X_O)[0]
DENSITY_TYPES = ["SetPosterior", "MapPosterior"]
SINGLE_SET_TYPES = ["MapPosterior", "Particles", "ExactPosterior"]

for_all_types = pytest.mark.parametrize(
    "result", ["SetPosterior", *SINGLE_SET_TYPES], indirect=True
)
for_density_types = pytest.mark.parametrize("result", DENSITY_TYPES, indirect=True)


@pytest.fixture(scope="module")
def results(inference, task):
    posterior = inference.build_posterior().set_default_x(X_O)
    settings = {"seed": 0, "show_progress_bars": False}
    instances = [
        posterior,
        transport.fit(task, X_O, "triangular", **settings),
        transport.fit(task, X_O, "svn", **settings),
        refine(posterior, task, num_samples=1000, seed=0),
    ]
    return {type(instance).__name__: instance for instance in instances}


@pytest.fixture
def result(results, request):
    return copy.deepcopy(results[request.param])


@for_all_types
def test_collected_draws_match_closed_form(result):
    assert isinstance(result, PosteriorResult)
    assert_close_to(result.collect_draws(2000, None, RandomStream(0)).float(), EXACT)


@for_all_types
def test_collected_draws_depend_only_on_stream(result):
    global_state = torch.get_rng_state()
    expected = result.collect_draws(10, None, RandomStream(1))
    assert torch.equal(result.collect_draws(10, X_O.flip(0), RandomStream(1)), expected)
    assert torch.equal(torch.get_rng_state(), global_state)


@for_all_types
def test_resolve_problem_returns_observation_prior_and_names(result):
    problem = result.resolve_problem()
    assert_close(problem.x_o, X_O)
    assert_close(problem.prior.log_prob(X_O), PRIOR.log_prob(X_O))
    assert problem.schema.parameters == ("offset", "slope")
    assert problem.schema.columns == ("t", "y")
    other_task = create_line_task()
    assert result.resolve_problem(X_O, other_task).task is other_task


@pytest.mark.parametrize("result", SINGLE_SET_TYPES, indirect=True)
def test_single_set_result_rejects_other_observation(result):
    with pytest.raises(ValueError, match="another set"):
        result.resolve_problem(X_O[:3])
    with pytest.raises(ValueError, match="another set"):
        result.collect_draws(10, X_O[:3], RandomStream(0))


@pytest.mark.parametrize("result", SINGLE_SET_TYPES, indirect=True)
def test_diagnostics_are_valid_netcdf_attributes(result):
    assert result.diagnostics["num_solves"] == result.num_solves > 0
    assert {type(value) for value in result.diagnostics.values()} <= {int, float, str}


@for_all_types
def test_pickled_result_gives_same_draws(result):
    expected = result.collect_draws(10, None, RandomStream(0))
    restored = pickle.loads(pickle.dumps(result))
    assert torch.equal(restored.collect_draws(10, None, RandomStream(0)), expected)


@for_density_types
def test_shapes_follow_sbi(result):
    assert result.sample().shape == (2,)
    assert result.sample((0,)).shape == (0, 2)
    assert result.sample(5).shape == (5, 2)
    assert result.sample((3, 4), x=X_O).shape == (3, 4, 2)
    assert result.log_prob(torch.zeros(2), x=X_O).shape == (1,)
    assert result.log_prob(torch.zeros(3, 4, 2), x=X_O).shape == (3, 4)


@for_density_types
def test_seed_determines_draws(result):
    expected = result.sample((5,), seed=3)
    assert torch.equal(result.sample((5,), seed=3), expected)
    assert not torch.equal(result.sample((5,), seed=4), expected)


@for_density_types
def test_log_prob_matches_closed_form_potential_and_named_columns(result):
    theta = EXACT.sample((500,))
    log_prob = result.log_prob(theta)
    assert (log_prob - EXACT.log_prob(theta)).mean().abs() < 0.03
    assert_close(result.potential(theta), log_prob)
    table = pd.DataFrame({"slope": theta[:, 1], "offset": theta[:, 0]})
    assert torch.equal(result.log_prob(table), log_prob)


@for_density_types
def test_log_prob_tracks_gradients_only_on_request(result):
    theta = torch.zeros(1, 2, requires_grad=True)
    assert not result.log_prob(theta).requires_grad
    assert result.log_prob(theta, track_gradients=True).requires_grad


@for_density_types
def test_invalid_arguments_raise_value_error(result):
    with pytest.raises(ValueError, match="2 parameter"):
        result.log_prob(torch.zeros(3))
    with pytest.raises(ValueError, match="NaN"):
        result.log_prob([0.0, torch.nan])
    with pytest.raises(ValueError, match="sample_shape"):
        result.sample((-1,))


@for_density_types
def test_proposal_density_matches_log_prob(result):
    assert isinstance(result, ProposalSource)
    stream = RandomStream(0)
    proposal = result.create_proposal(result.schema.parse_observation(X_O), stream)
    z, log_prob = proposal.sample_and_log_prob(2000, stream)
    theta = result.normalizer.to_theta(z)
    assert_close_to(theta.float(), EXACT)
    expected = result.log_prob(theta) + result.normalizer.compute_log_jacobian(z)
    assert (log_prob - expected).abs().mean() < 0.01
