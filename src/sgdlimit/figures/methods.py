"""A paragraph of methods for a paper, made from the cases that a study ran.

The equations that a study's cases were run with, for its report.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from latex2mathml.converter import convert

from sgdlimit import __version__
from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.result import Result
from sgdlimit.problem import starts
from sgdlimit.problem.language import listing
from sgdlimit.problem.language.equations import graph_of, names_read, parameter_values, tables_of
from sgdlimit.problem.model import Model, changed_options
from sgdlimit.runs.case import Case

_MOST_LISTED = 4
# What an option adds to the default model. A value takes the place of the braces.
_OPTIONS = {
    "teacher_activation": "the teacher's activation {}",
    "teacher_second": "the teacher's second layer {}",
    "target": "the target {} in place of the teacher's output",
    "loss": "the {} loss",
    "readout": "the readout {}",
    "gamma_second": "a second layer trained at the rate {}",
    "weight_decay": "the weight decay {}",
    "batch": "batches of {} samples",
    "momentum": "the momentum {}",
    "schedule": "the factor {} on the learning rates",
    "spherical": "each student rescaled to the sphere after every step",
    "inputs": "{} coordinates of the inputs",
    "spectrum": "the spectrum {} of the inputs' covariance",
}
_LINES_MEANING = (
    "Each step takes a new input x, which is standard normal in d dimensions. In the equations "
    "below, h and z are the vectors of the students' and the teachers' fields w·x/√d, and the step "
    "adds dw·x/√d to the students' weights w."
)
# What a name means in the lines that have it.
_NAMES_MEANINGS = {
    "zeta": "zeta is a standard normal",
    "xx": "xx is |x|²/d",
    "norm2": "norm2 holds each student's |w|²/d",
    "schedule": "schedule multiplies dw",
    "decay": "each student is first multiplied by 1 − decay/d",
    "scale": "the normal input is multiplied by scale",
    "shift": "each teacher's weights over √d, times its entry of shift, are added to the input",
    "risk": "the risk is the mean of the line risk",
}
_TIME = "After α·d samples, the time is t = α·max(γ_eff, γ_eff²)."
_STARTS = {
    "fixed": "a quarter of one teacher plus a direction of its own, of squared length d/2",
    "span": "a fixed combination of the teachers",
    "random": "independent normal weights",
}
_ENGINES = {
    "overlaps": "a Markov chain on the overlaps that has the law of SGD at that d",
    "blocks": "a Markov chain on the overlaps that has the law of SGD at that d",
    "weights": "SGD on the weights in d dimensions",
    "diffusion": "the diffusion limit, which only approximates SGD",
}


def _joined(words: Iterable[str], last: str = "and") -> str:
    *others, final = dict.fromkeys(words)
    return f"{', '.join(others)} {last} {final}" if others else final


def _word(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "erf(x/√2)" if value == "erf" else str(value)


def _values(values: Iterable[Any]) -> str:
    """Many numbers are given by their range."""
    distinct = list({_word(value): value for value in values}.values())
    if not all(isinstance(value, int | float) for value in distinct):
        return _joined(map(_word, distinct), "or")
    if len(distinct) > _MOST_LISTED:
        return f"{_word(min(distinct))} to {_word(max(distinct))}"
    return _joined(map(_word, sorted(distinct)), "or")


def _changes(models: Sequence[Model], options: Iterable[str]) -> Iterator[str]:
    for name in options:
        given = [changed_options(model)[name] for model in models if name in changed_options(model)]
        if given:
            yield _OPTIONS[name].format(_values(given)) + (
                " (in some cases)" if len(given) < len(models) else ""
            )


def _key(models: Sequence[Model], name: str) -> str:
    return _values(getattr(model, name) for model in models)


def _standard_model(models: Sequence[Model]) -> Iterator[str]:
    p, k, sigma, gamma, effective, noise = (
        _key(models, name) for name in ("p", "k", "activation", "gamma", "gamma_eff", "noise")
    )
    yield (
        f"We studied one-pass SGD in a two-layer student–teacher network, with the student's width "
        f"p = {p}, the teacher's width k = {k}, the activation σ = {sigma} and label noise of "
        f"variance Δ = {noise}. The learning rate was γ = {gamma}, and the effective one "
        f"γ_eff = {effective}. {_TIME}"
    )
    changes = list(_changes(models, _OPTIONS))
    yield (
        f"{'In the standard setting, the' if changes else 'The'} inputs x are standard "
        "normal in d dimensions, a network's output is the mean of σ(w·x/√d) over its units, and "
        "each step takes one new sample, and subtracts γ times the gradient of half its squared "
        "residual from the weights w."
    )
    if changes:
        yield f"We departed from that with {_joined(changes)}."


def _named_values(models: Sequence[Model]) -> Iterator[str]:
    """Yield each number, table and activation that the lines read, with the values that it took."""
    values: dict[str, list[Any]] = {}
    for model in models:
        graph, read = graph_of(model), names_read(graph_of(model).lines)
        numbers = {x: y[0] if len(y) == 1 else list(y) for x, y in parameter_values(model).items()}
        activations = {"teacher_sigma": model.activation} | dict(graph.activations)
        for name, value in (numbers | tables_of(model) | activations).items():
            if name in read:
                values.setdefault(name, []).append(value)
    return (f"{name} was {_values(each)}" for name, each in values.items())


def _own_model(models: Sequence[Model], is_first: bool) -> Iterator[str]:
    """Describe models by their lines in force, and by no key that those do not read."""
    yield (
        f"We {'' if is_first else 'also '}studied a one-pass algorithm with p = {_key(models, 'p')}"
        f" students and k = {_key(models, 'k')} teachers. {_LINES_MEANING}"
    )
    by_lines: dict[str, list[Model]] = {}
    for model in models:
        by_lines.setdefault("; ".join(listing.text_lines(model)), []).append(model)
    for number, (lines, alike) in enumerate(by_lines.items()):
        subject = "In other cases, they were" if number else "In the order computed, they were"
        yield f"{subject}: {lines}."
        if values := list(_named_values(alike)):
            yield f"In those, {'; '.join(values)}."
    used = {x for model in models for x in listing.shown_lines(model)}
    used.update(*(names_read(listing.shown_lines(model)) - {"schedule"} for model in models))
    meanings = [meaning for name, meaning in _NAMES_MEANINGS.items() if name in used]
    if any(name.endswith("(0)") for name in used):
        meanings.append("a variable v starts at v(0), and each step adds any dv, over d, to it")
    yield f"Here {'; '.join(meanings)}."
    if changes := list(_changes(models, listing.KEYS_OUTSIDE_THE_LINES)):
        yield f"We ran that with {_joined(changes)}."
    yield f"The effective learning rate was γ_eff = {_key(models, 'gamma_eff')}. {_TIME}"


def _model(models: Sequence[Model]) -> Iterator[str]:
    if standard := [model for model in models if not model.equations]:
        yield from _standard_model(standard)
    if own := [model for model in models if model.equations]:
        yield from _own_model(own, is_first=not standard)


def _start(case: Case) -> str:
    if not isinstance(case.start, starts.Start):
        return "given overlaps"
    settings = [f"{x} = {y}" for x, y in starts.describe(case.start).items() if x != "name"]
    return _STARTS[case.start.name] + (f" ({', '.join(settings)})" if settings else "")


def _runs(results: Sequence[Result]) -> Iterator[str]:
    cases = [result.case for result in results]
    yield f"Each student began from {_joined(map(_start, cases), 'or from')}."
    for engine in dict.fromkeys(_ENGINES[case.engine] for case in cases):
        some = [case for case in cases if _ENGINES[case.engine] == engine]
        count = "one case" if len(some) == 1 else f"each of {len(some):,} cases"
        d, seeds = _values(case.d for case in some), _values(case.seeds for case in some)
        horizon = _values(float(f"{case.time[-1]:.3g}") for case in some)
        until = "until a first passage or " if all(case.passage for case in some) else ""
        yield (
            f"In {count}, with d = {d}, the number of independent runs was {seeds}. They went on "
            f"{until}up to t = {horizon}, and were made by {engine}."
        )
    if diverged := sum(result.diverged for result in results):
        total = sum(case.seeds for case in cases)
        yield f"Of the {total:,} runs, {diverged:,} diverged, and none was left out."


def _theory(results: Sequence[Result]) -> Iterator[str]:
    if solved := [result for result in results if "full" in result.case.odes]:
        error = max(result.solver_error for result in solved)
        yield (
            "We solved the ODE of the overlaps Q and M from the same start, with an estimated "
            f"numerical error of at most {error:.1e}. A run's error is its largest distance from "
            "that solution, in any entry and at any step."
        )
    if any(result.case.predictions for result in results):
        yield "Predicted errors are those of the Gaussian limit, which has no free parameter."


def _statistics(analyses: int) -> Iterator[str]:
    yield (
        f"Intervals have the confidence level {bootstrap.confidence(analyses):.0%}, with standard "
        f"errors from {bootstrap.RESAMPLES} bootstrap resamples of the runs."
    )
    if analyses > 1:
        yield (
            f"Runs were added over at most {analyses} interim analyses, and that level has "
            "Bonferroni's correction for them."
        )
    yield (
        "A claim counts as confirmed if its interval lies within the range that it allows, and as "
        "refuted if it lies wholly outside."
    )


def paragraph(results: Sequence[Result], has_claims: bool) -> str:
    cases = [result.case for result in results]
    models = list(dict.fromkeys(case.model for case in cases))
    sentences = [*_model(models), *_runs(results), *_theory(results)]
    if has_claims:
        sentences += _statistics(max(case.analyses for case in cases))
    return " ".join([*sentences, f"All of this was computed with sgdlimit {__version__}."])


_MOST_VALUES = 6


def _some(values: list[str]) -> str:
    if len(values) > _MOST_VALUES:
        values = [*values[: _MOST_VALUES - 1], f"… ({len(values):,} values)"]
    return ", ".join(values)


def typeset_models(models: Iterable[Model]) -> list[dict[str, Any]]:
    """For each different set of lines: those in MathML, and the values that its names take."""
    alike: dict[object, list[Model]] = {}
    for model in dict.fromkeys(models):
        alike.setdefault(tuple(listing.shown_lines(model).items()), []).append(model)
    found = []
    for group in alike.values():
        values: dict[str, dict[str, None]] = {}
        for model in group:
            for name, value in listing.settings(model).items():
                values.setdefault(name, {})[value] = None
        found.append(
            {
                "lines": [convert(" = ".join(sides)) for sides in listing.latex_lines(group[0])],
                "values": {name: _some(list(each)) for name, each in values.items()},
            }
        )
    return found
