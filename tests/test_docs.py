"""The manual's Python code, its links and paths, and the docstrings of the public API."""

import dataclasses
import inspect
import math
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from problems import SMALL_ARCHITECTURE

import sbi_cfmtr
from sbi_cfmtr import Architecture, FMPE_Transformer, transport

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_CODE = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]
PUBLIC_OBJECTS = {
    **{name: getattr(sbi_cfmtr, name) for name in sbi_cfmtr.__all__ if name != "transport"},
    **{f"transport.{name}": getattr(transport, name) for name in transport.__all__},
}
PUBLIC_CALLABLES = {name: value for name, value in PUBLIC_OBJECTS.items() if callable(value)}
REFERENCE = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))

TRAINING_STEP_COUNT = 40
MAX_SIMULATION_COUNT = 2000
DESIGN_SAMPLE_COUNT = 512


@pytest.fixture
def reduced_sizes(monkeypatch):
    """Reduce the network, the training and the draw counts, and leave the manual's code as is."""
    train = FMPE_Transformer.train
    from_task = FMPE_Transformer.from_task

    def train_briefly(self, **options):
        return train(self, **options | {"steps": TRAINING_STEP_COUNT})

    def from_few_simulations(task, num_simulations, **options):
        return from_task(task, min(num_simulations, MAX_SIMULATION_COUNT), **options)

    monkeypatch.setattr(Architecture, "from_parameter_count", lambda count: SMALL_ARCHITECTURE)
    monkeypatch.setattr(FMPE_Transformer, "train", train_briefly)
    monkeypatch.setattr(FMPE_Transformer, "from_task", from_few_simulations)
    for name in ("rank_designs", "choose_designs"):
        function = partial(getattr(sbi_cfmtr, name), num_samples=DESIGN_SAMPLE_COUNT)
        monkeypatch.setattr(sbi_cfmtr, name, function)


def assert_in_unit_interval(samples, shape):
    assert samples.shape == shape
    assert ((samples >= 0) & (samples <= 1)).all()


def check_readme(variables):
    assert_in_unit_interval(variables["samples"], (10_000, 6))
    x_o = torch.tensor(variables["x_o"])
    predictions = variables["task"].forward(variables["exact"].samples, x_o[:, :1])
    noise_sd = torch.tensor([2.0, 1.0])
    assert ((predictions.mean(0) - x_o[:, 1:]).abs() < 2 * noise_sd).all()


def check_darcy(variables):
    assert variables["samples"].shape == (500, 16)
    assert variables["mean"].shape == variables["sd"].shape == (64, 64)
    assert (variables["mean"] > 0).all() and (variables["sd"] > 0).all()
    assert Path("darcy.png").exists()


def check_design(variables):
    ranking = variables["ranking"]
    assert ranking.gain.shape == (11,)
    assert ((ranking.gain > 0) & (ranking.gain < math.log(DESIGN_SAMPLE_COUNT))).all()
    chosen_times = set(variables["plan"].designs.flatten().tolist())
    assert len(chosen_times) == 2
    assert chosen_times <= set(variables["times"].tolist())
    assert_in_unit_interval(variables["samples"], (1000, 6))
    assert Path("gain.png").exists()


def check_long_runs(variables):
    assert len(variables["store"]) == 2000
    assert Path("toy.checkpoint").exists()
    assert_in_unit_interval(variables["samples"], (1000, 1))


def check_sbi(variables):
    assert_in_unit_interval(variables["samples"], (1000, 6))
    assert_in_unit_interval(variables["batched_samples"], (100, 20, 6))
    assert_in_unit_interval(variables["mode"], (1, 6))
    log_density = variables["log_density"]
    assert log_density.shape == (1000,)
    # The prior's log density is 0, so this mean is the KL divergence from the prior.
    assert log_density.mean() > 0
    assert variables["ranks"].shape == (100, 6)


def check_simulators(variables):
    assert list(variables["posterior"].parameter_names) == ["peak", "rate"]
    # The regression of the log concentration on time gives a peak of 20.6 and a rate of 0.137.
    low, high = variables["samples"].quantile(torch.tensor([0.05, 0.95]), dim=0)
    assert low[0] < 20.6 < high[0] and low[1] < 0.137 < high[1]
    prior_interval_width = 0.9 * (50 - 1)
    assert high[0] - low[0] < 0.75 * prior_interval_width
    expected = 20 * torch.tensor([-0.6, -0.1, -0.6]).exp()
    torch.testing.assert_close(variables["predictions"].flatten(), expected, rtol=1e-4, atol=0)


def check_noise(variables):
    flags = variables["task"].schema.flag_censored_cells(torch.tensor(variables["x_o"]))
    assert flags[:, 0].tolist() == [0, 0, 0, -1]
    # The three measured concentrations each give a rate from 0.17 to 0.21.
    assert 0.17 < variables["result"].samples[:, 0].median() < 0.21


def check_ode(variables):
    absorption, elimination = variables["theta"].detach().T[..., None]
    ages = torch.tensor([30.0, 18.0, 6.0])
    decays = (-elimination * ages).exp() - (-absorption * ages).exp()
    expected = (100 * absorption / (absorption - elimination) * decays).sum(1)
    torch.testing.assert_close(variables["states"][:, 0, 1], expected)
    assert (variables["theta"].grad[:, 1] < 0).all()
    expected = 100 * torch.tensor([-2.175, -0.39995]).exp()
    torch.testing.assert_close(variables["amounts"].flatten(), expected, rtol=1e-3, atol=0)


def check_populations(variables):
    # posteriordb's reference has means of 4.41, 3.60 and 6.15, and sds of 3.31, 3.20 and 5.62.
    result = variables["result"]
    assert float(result.samples.mean()) == pytest.approx(4.41, abs=0.33)
    assert float(result.sd_samples.mean()) == pytest.approx(3.60, abs=0.32)
    assert float(result.group_samples[:, 0].mean()) == pytest.approx(6.15, abs=0.56)
    # Quadrature gives these for a ninth school, with an sd of 2.9, and for the eight refits.
    assert float(variables["school"].samples.mean()) == pytest.approx(12.39, abs=0.29)
    assert variables["loo"].elpd == pytest.approx(-30.74, abs=0.2)
    assert variables["ranking"].best.tolist() == [2.0]


def check_predictions(variables):
    # The regression of the log concentration on time gives a peak of 20.6 and a rate of 0.137.
    derived = variables["result"].derived
    assert float(derived["half_life"].median()) == pytest.approx(math.log(2) / 0.137, rel=0.03)
    assert float(derived["is_slow"].mean()) == pytest.approx(0.635, abs=0.05)
    expected = 20.6 * torch.exp(-0.137 * torch.tensor([0.0, 8.0, 24.0]))
    assert torch.allclose(variables["curves"].float().median(0).values[:, 0], expected, rtol=0.04)
    log_noise = (variables["measurements"] / variables["curves"]).log()
    assert float(log_noise.std()) == pytest.approx(0.1, rel=0.05)
    assert (variables["decline"] > 0).all()


def check_priors(variables):
    slow_rate, fast_rate, amplitude, *fractions = variables["result"].samples.T
    assert (slow_rate < fast_rate).all() and (amplitude == 10).all()
    assert torch.allclose(sum(fractions), torch.ones(()))
    # The signal at 8 hours, 2.1 of 10, is mostly the constant.
    assert 0.15 < fractions[2].mean() < 0.23
    assert variables["sensitivity"].loc["fast_rate", "prior"] > 0.05


def check_surrogate(variables):
    expected = variables["task"].forward([[0.4], [0.6]], [[0.2], [1.0]])
    torch.testing.assert_close(variables["predictions"].float(), expected, atol=0.02, rtol=0)
    assert variables["exact"].method == "surrogate"
    assert variables["exact"].is_exact and not variables["approximate"].is_exact


def check_tables(variables):
    table = variables["table"]
    assert table.to_numpy().tolist() == [
        [1.0, "north", 3.1, 1.0],
        [6.5, "south", 2.2, 2.5],
        [25.0, "north", 0.5, 3.9],
    ]
    assert variables["rows"][:, 1].tolist() == [0, 1, 0]
    flags = variables["task"].schema.flag_censored_cells(variables["rows"])
    assert flags[:, 0].tolist() == [0, 0, -1]


def check_transport(variables):
    result = variables["result"]
    assert result.converged
    assert result.samples.shape == (128, 1025)
    mean, variance = variables["task"].exact_moments(variables["x_o"])
    assert ((result.samples.mean(0) - mean).square() / variance).mean().sqrt() < 0.2
    banana = variables["banana"]
    axis = torch.linspace(-4, 4, 400)
    grid = torch.cartesian_prod(axis, axis)
    log_joint = banana.log_likelihood(grid, banana.x_o) + banana.get_prior().log_prob(grid)
    log_evidence = log_joint.logsumexp(0) + 2 * (axis[1] - axis[0]).log()
    assert variables["exact"].log_evidence == pytest.approx(float(log_evidence), abs=0.05)
    assert variables["samples"].shape == (1000, 500)
    assert variables["samples"].isfinite().all()


def check_exact_result(variables):
    result = variables["result"]
    grid = torch.linspace(0, 1, 10_001)[:, None]
    log_likelihood = variables["task"].log_likelihood(grid, variables["x_o"])
    log_evidence = float(log_likelihood.logsumexp(0)) - math.log(len(grid))
    assert result.log_evidence == pytest.approx(log_evidence, abs=0.1)
    mean = float(log_likelihood.softmax(0) @ grid[:, 0])
    assert abs(result.samples.mean() - mean) < 0.2 * result.samples.std()


def check_trust(variables):
    check_exact_result(variables)
    assert variables["calibration"].table["sets"].sum() == 1000
    assert variables["check"].p_value > 0.01
    assert_in_unit_interval(variables["samples"], (1000, 1))
    assert Path("calibration.png").exists() and Path("toy.nc").exists()


RESULT_CHECKS = {
    "README.md": check_readme,
    "darcy.md": check_darcy,
    "design.md": check_design,
    "long-runs.md": check_long_runs,
    "noise.md": check_noise,
    "ode.md": check_ode,
    "populations.md": check_populations,
    "predictions.md": check_predictions,
    "priors.md": check_priors,
    "sbi.md": check_sbi,
    "simulators.md": check_simulators,
    "single-set.md": check_exact_result,
    "surrogate.md": check_surrogate,
    "tables.md": check_tables,
    "transport.md": check_transport,
    "trust.md": check_trust,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("reduced_sizes")
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_manual_code_gives_documented_results(page, monkeypatch):
    if page.name == "surrogate.md":
        monkeypatch.setattr("sbi_cfmtr.inference.preparation.MIN_SURROGATE_STEP_COUNT", 1)
        monkeypatch.setattr("sbi_cfmtr.training.surrogate_fit._STEP_RATIO", 5)
        monkeypatch.setattr("sbi_cfmtr.training.surrogate_fit._BATCH_SIZE", 256)
    variables = {"__name__": "manual"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), variables)
    RESULT_CHECKS[page.name](variables)


def test_source_paths_in_manual_exist():
    pattern = r"`((?:[\w.-]+/)+(?:[\w.-]+\.(?:py|pyi|md|html))?)`"
    generated_directories = ("out/", "site/", "result/")
    paths = {
        path
        for page in PAGES
        for path in re.findall(pattern, page.read_text(encoding="utf-8"))
        if not path.startswith(generated_directories)
    }
    assert {"sampling/kernels.py", "examples/benchmarks/", "tests/test_docs.py"} <= paths
    missing_paths = [
        path
        for path in paths
        if not ((ROOT / path).exists() or (ROOT / "sbi_cfmtr" / path).exists())
    ]
    assert missing_paths == []


def test_contributing_describes_every_package():
    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    packages = [path.parent.name for path in ROOT.glob("sbi_cfmtr/*/__init__.py")]
    assert [package for package in packages if f"| `{package}/` |" not in text] == []


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_outside_site_resolve(name):
    """`make docs` checks the links of the pages in docs/."""
    links = re.findall(r"\]\((?!https?:)(.+?)\)", (ROOT / name).read_text(encoding="utf-8"))
    assert links
    for link in links:
        path, _, anchor = link.partition("#")
        target = ROOT / (path or name)
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_api_page_lists_exactly_the_public_names():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| \[`(.+?)`\]", text, re.MULTILINE)) == sorted(PUBLIC_OBJECTS)


def test_reference_renders_exactly_the_public_names():
    names = re.findall(r"^::: sbi_cfmtr\.(\S+)$", REFERENCE, re.MULTILINE)
    assert sorted(names) == sorted(PUBLIC_OBJECTS)


def list_section_entries(docstring, title):
    """Return the names that the Google-style section `title` of `docstring` describes."""
    section = re.search(rf"^{title}:\n((?:(?: .*)?(?:\n|$))+)", docstring, re.MULTILINE)
    if section is None:
        return set()
    return set(re.findall(r"^    \*{0,2}(\w+)(?: \(.*?\))?:", section[1], re.MULTILINE))


def is_exception_type(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def list_parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def list_rendered_members(name):
    """Return the names of the members that the reference shows for the public class `name`."""
    option = re.search(rf"::: sbi_cfmtr\.{name}\s+options:\s+members: \[([^]]*)\]", REFERENCE)
    if option is not None:
        return re.findall(r"\w+", option[1])
    return [member for member in vars(PUBLIC_CALLABLES[name]) if not member.startswith("_")]


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_public_docstring_has_all_arguments_and_an_example(name):
    value = PUBLIC_CALLABLES[name]
    docstring = inspect.cleandoc(value.__doc__ or "")
    assert re.search(r"^Examples:\n(.*\n)*? +>>> ", docstring, re.MULTILINE)
    arguments = list_section_entries(docstring, "Args")
    attributes = list_section_entries(docstring, "Attributes")
    if dataclasses.is_dataclass(value):
        assert arguments <= list_parameters(value) <= arguments | attributes
    elif arguments or not (attributes or is_exception_type(value)):
        # Users construct neither exceptions nor result types, which have only attributes.
        assert arguments == list_parameters(value)


def test_rendered_method_docstrings_have_all_arguments():
    members = {
        f"{name}.{member}": getattr(cls, member)
        for name, cls in PUBLIC_CALLABLES.items()
        if inspect.isclass(cls)
        for member in list_rendered_members(name)
    }
    methods = {name: member for name, member in members.items() if callable(member)}
    assert {"Task.simulate", "FMPE_Transformer.from_task", "SetPosterior.sample"} <= set(methods)
    incomplete_methods = [
        name
        for name, method in methods.items()
        if not method.__doc__
        or list_section_entries(inspect.getdoc(method), "Args") != list_parameters(method)
    ]
    assert incomplete_methods == []
