import json
from unittest.mock import Mock

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from sgdlimit import studies
from sgdlimit.config import reference, schema
from sgdlimit.config.yamlfile import ConfigError
from sgdlimit.costs import batches
from sgdlimit.execution import plan
from sgdlimit.problem.keys import parsing

from helpers import ROOT

CLEAN = """\
studies:
  mine:
    kind: sweep
    d: [10, 10000]
    p: 4
    gamma_eff: [0.0625, 1]
    noise: 0.001
    seeds: 8
"""
ALIASES = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: *a{n - 1}}}\n" for n in range(1, 3000))
SHIPPED = [
    ROOT / "config.yaml",
    ROOT / "src/sgdlimit/templates/config.yaml",
    *sorted(ROOT.glob("examples/*.yaml")),
]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.yaml").write_bytes(text.encode())
        return schema.load([tmp_path / "c.yaml"])

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("0.001", x) for x in ["1e-3", "1E-3", "'0.001'", "[0.001]", "1/1000", ".001", "10^-3"]),
        *(("10000", x) for x in ["1e4", "10_000", "10000.0", '"10000"', "10**4"]),
        *(("0.0625", x) for x in ["1/16", "1 / 16", "2^-4", "2^−4"]),
        (", 1]", ", 1.0]"),
        ("[10, 10000]", "[010, 10000]"),
        ("[10, 10000]", "[10,10000]"),
        ("[10, 10000]", "[10000, 10, 1e4]"),
        ("[10, 10000]", "{from: 10, to: 1e4, factor: 1000}"),
        ("[10, 10000]", "{from: 10, to: 1e4, count: 2}"),
        ("p: 4", "p: [4]  # Breite, γ und Δ"),
        ("p: 4", "<<: {p: 4, seeds: 99}"),
        ("p: 4", "p: 4\n    start: {name: fixed, P: [[1, 0], [0, 1]]}"),
        ("p: 4", "<<: [{p: 4}, {p: 9, k: 2}]"),
        ("p: 4", "<<: {P: 9}\n    p: 4"),
        ("kind: sweep", "Kind: Sweep"),
        ("studies", "STUDIES"),
        ("p: 4", "P: 4\n    activation: ERF\n    engine: Auto\n    start: {Name: Fixed, p: }"),
        ("[10, 10000]", "{From: 10, TO: 1e4, Count: 2, factor: }"),
        ("p: 4", "description:\n    p:\n    start:\n    horizon: ''\n    gamma:"),
        ("studies", "cache:\ncluster:\nlimits:\nstudies"),
        ("\n", "\r\n"),
        (": ", ":\xa0"),
        ("studies", "\ufeffstudies"),
        ("studies", "---\nstudies"),
    ],
)
def test_spellings_give_the_same_study_and_cache(load, old, new):
    clean, typed = (load(text).studies["mine"] for text in (CLEAN, CLEAN.replace(old, new)))
    assert json.dumps(typed.stored_settings()) == json.dumps(clean.stored_settings())
    assert [case.identity.key for case in typed.cases] == [
        case.identity.key for case in clean.cases
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("noise", "nosie", "c.yaml:7: studies.mine.nosie: unknown key; did you mean 'noise'"),
        ("studies", "study", "c.yaml:1: study: unknown key; did you mean 'studies'"),
        ("sweep", "swep", "c.yaml:2: studies.mine: unknown kind 'swep'; did you mean 'sweep'"),
        ("    kind: sweep\n", "", "studies.mine: needs the key kind"),
        ("0.001", "-0.001", "c.yaml:7: studies.mine.noise: must be 0 or more"),
        ("0.001", ".nan", "studies.mine.noise: must be a finite number"),
        ("0.001", "1e999", "studies.mine.noise: must be a finite number"),
        ("0.001", "1/0", "studies.mine.noise: must be a finite number"),
        ("0.001", "[1, null]", "studies.mine.noise: must be a finite number, not empty"),
        ("0.001", "0,001", "studies.mine.noise: '0,001' has a comma"),
        ("0.001", "[0,5]", "c.yaml:7: studies.mine.noise: 0,5 could be one number or two"),
        ("0.0625", "1,5", "studies.mine.gamma_eff: 1,5 could be"),
        ("10, 10000", "10,000", "studies.mine.d: 10,000 could be"),
        ("10000", "100.5", "c.yaml:4: studies.mine.d: must be a whole number"),
        ("10000", "0x10", "studies.mine.d: must be a finite number"),
        ("[10, 10000]", "[]", "studies.mine.d: must hold at least one"),
        ("[10, 10000]", "{from: 1, to: 9}", "studies.mine.d: a range takes"),
        ("seeds: 8", "seeds: 0", "c.yaml:8: studies.mine.seeds: must be a whole number, 1 or more"),
        ("p: 4", "p: true", "c.yaml:5: studies.mine.p: must be a finite number, not 'true'"),
        ("p: 4", "p: 4\n    p: 5", "c.yaml:6: studies.mine.p: this key is repeated"),
        ("    p: 4", "\tp: 4", "c.yaml:5: a tab"),
        ("p: 4", "gamma: 1", "studies.mine: give one of gamma and gamma_eff, not both"),
        ("p: 4", "p: 20", "studies.mine: the start has rank 22"),
        (
            "p: 4",
            "p: 1\n    k: 1\n    start: {Q: [[1]], M: [[2]]}",
            "studies.mine.start: Ω .* not positive semi",
        ),
        ("p: 4", "start: {Q: [[1]], M: [[0, 0]]}", "studies.mine: the start's Q has 1 students"),
        ("p: 4", "start: spam", "studies.mine.start: unknown start 'spam'; did you mean 'span'"),
        ("sweep\n    d: [10, 10000]", "rate\n    d: 100", "too thin to fit a rate: d must"),
        ("mine", "../up", "c.yaml:2: studies.../up: a study's name is a folder's"),
        ("mine", "report", "the workflow uses this name"),
        ("10000", "1e15", "past limits.cpu_hours .* costliest case is d=1000000000000000, p=4"),
        ("seeds: 8", "seeds: 1e9", "past limits.disk_gb"),
        ("[10, 10000]", "{from: 1e4, to: 1e6, count: 9000}", "18,000 cases, past limits.cases"),
        (
            "seeds: 8",
            "seeds: 8\ncluster: {kind: scheduler}",
            "cluster: 'kind: scheduler' goes with",
        ),
        (CLEAN, "# nothing\n", "c.yaml: the file is empty"),
        (CLEAN, "studies:\n", "studies: this key is needed"),
        ("p: 4", "p: 4\n    P: 5", "c.yaml:6: studies.mine.P: this key is repeated"),
        ("p: 4", "p: 1e300*d^50", "out of range"),
        ("p: 4", "p: " + "1" * 10**5 + "x", "a number may have 400 characters"),
        ("p: 4", "<<: 4", "c.yaml:5: studies.mine: << takes a block"),
        ("p: 4", "? [p]\n    : 4", "a key must be a word"),
        ("p: 4", "activation: ~nouser/a.py", "the home of a user who is not known"),
        ("[10, 10000]", "{from: 1e-300, to: 1e300, factor: 2}", "a range must lie between"),
        ("studies", "cache: ~nouser/x\nstudies", "c.yaml:1: cache: .* user who is not known"),
        ("studies", 'cache: "a\\0b"\nstudies', "cache: the path must be a path"),
        (
            "seeds: 8",
            "seeds: 1e8\n    records: 2\ncluster: {job_cpu_hours: 1e-300}",
            "jobs, and the",
        ),
        ("studies", "cluster: {dashboard_port: 70000}\nstudies", "must be at most 65,535"),
        ("mine", "語" * 90, "a study's name is a folder's"),
        (CLEAN, ALIASES, "c.yaml:6: .* more than 300,000 values"),
        (CLEAN, "studies: " + "[" * 3000, "c.yaml:1: .*nest"),
        (CLEAN, MERGES, "nested too deeply"),
        (CLEAN, "studies: &a {<<: *a}", r"c.yaml:1: \*a must come after the end of its anchor"),
        (CLEAN, "#" * 9_000_000, "past the limit of 8,000,000 characters"),
    ],
    ids=lambda text: text[:40],
)
def test_a_fault_gets_one_line_that_names_its_place_and_cause(load, old, new, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(CLEAN.replace(old, new))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("kind", studies.KINDS)
def test_every_key_that_is_left_empty_has_its_default(kind):
    least = {"kind": kind} | (
        {"d": 32, "gamma": 1} if kind in ("sweep", "floors", "passage") else {}
    )
    default = studies.parse(least).stored_settings()
    for key in default.keys() - least.keys() - {"keep"}:
        assert studies.parse(least | {key.upper(): None}).stored_settings() == default
    assert studies.parse(least | {"keep": None}).keep is None  # Which means all.


def test_a_later_file_changes_a_key_in_any_letter_case(tmp_path):
    (first := tmp_path / "a.yaml").write_text(CLEAN)
    (second := tmp_path / "b.yaml").write_text("Studies: {mine: {SEEDS: 3}}")
    assert schema.load([first, second]).studies["mine"].seeds == 3


def test_a_huge_study_is_planned_without_listing_its_batches(load, monkeypatch):
    monkeypatch.setattr(batches, "Span", counted := Mock(wraps=batches.Span))
    config = load("studies: {s: {kind: sweep, d: 1e7, gamma_eff: 1, seeds: 1e7, keep: 1}}")
    assert "10,000,000" in plan.table(config)
    assert counted.call_count < 100


def test_a_limit_can_be_raised(load):
    costly = CLEAN.replace("seeds: 8", "seeds: 1e9")
    assert load(costly + "limits: {disk_gb: 1e6}").studies["mine"].seeds == 10**9


@pytest.mark.parametrize("gamma", ["8*d^-1/2", "8 * d**(-0.5)", "8/d^0.5", "8·d^−1/2"])
def test_powers_of_d(gamma):
    study = studies.parse({"kind": "sweep", "d": [16, 256], "gamma": gamma, "p": "2*d^1/4"})
    assert [(case.model.p, case.model.gamma) for case in study.cases] == [(4, 2), (8, 0.5)]


def test_a_range_gives_the_values_that_one_would_type():
    grid = {
        "d": {"from": 10, "to": 1000, "count": 3},
        "noise": {"from": 1e-5, "to": 0.1, "factor": 10},
    }
    study = studies.parse({"kind": "sweep", "gamma": 1} | grid)
    assert (study.d, study.noise) == ((10, 100, 1000), (1e-5, 1e-4, 1e-3, 1e-2, 0.1))


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_number_survives_being_written(x):
    assert parsing.number(repr(x)) == parsing.number(f"{x:.17E}") == x


@pytest.fixture(scope="module")
def validator():
    """A validator for the published schema, which is itself checked once, since that is slow."""
    published = json.loads(reference.json_schema())
    kind = jsonschema.validators.validator_for(published)
    kind.check_schema(published)
    return kind(published)


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_shipped_configs_fit_the_schema_and_survive_being_stored(file, validator):
    validator.validate(yaml.safe_load(file.read_text()))
    for study in schema.load([file]).studies.values():
        again = studies.parse(json.loads(json.dumps(study.stored_settings())))
        assert [case.identity.name for case in again.cases] == [
            case.identity.name for case in study.cases
        ]


def test_the_shipped_rate_study_has_its_reach():
    cases = schema.load([ROOT / "config.yaml"]).studies["rate"].cases
    g, d = [case.model.gamma_eff for case in cases], [case.d for case in cases]
    assert (min(g), max(g)) == (1 / 256, 256)
    assert min(d) < 100 < 10**9 <= max(d)
    at_one = [case.d for case in cases if case.model.gamma_eff == 1]
    assert max(at_one) >= 1000 * min(at_one)


@pytest.mark.parametrize("name", reference.FILES)
def test_generated_files_are_current(name):
    """Run ``python -m sgdlimit.config.reference`` to make them so."""
    assert (ROOT / name).read_text() == reference.FILES[name]()
