"""A paragraph of methods for a paper, which says what a study ran and how.

It is made from the results' *cases*, each of which is one model, start and dimension, so it says
only what was run. `model_text.py` describes their models. The sentences here are on their starts,
their runs, their ODEs and the statistics. The workflow's job `plot` writes the paragraph beside the
figures.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.result import Result
from sgdlimit.figures import model_text
from sgdlimit.figures.wording import format_value, format_values, in_some_cases, join
from sgdlimit.problem import starts
from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.keys import spectrum
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.overlaps import Overlaps, Weights, has_bands
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.theory import odes
from sgdlimit.theory.means import recognition, step_means
from sgdlimit.theory.means.averages import best_averages, has_exact_correlation
from sgdlimit.theory.means.measures.closed import ClosedMeasure
from sgdlimit.theory.means.measures.methods import method_for

_MAX_ENTRIES_LISTED = 16  # A larger array of a start is only said to be given.
_START_PHRASES = {
    "fixed": "a quarter of one w* plus a direction of its own, whose overlap with itself was 1/2",
    "span": "a fixed combination of the w*",
    "random": "independent normal weights",
}
# How each engine makes a run. The algorithm's name takes the place of the braces.
_ENGINE_PHRASES = {
    "overlaps": "a Markov chain on the overlaps that has the law of {} at that d",
    "blocks": "a Markov chain on the overlaps that has the law of {} at that d",
    "weights": "running {} on the weights in d dimensions",
    "diffusion": "the diffusion limit, which only approximates {}",
}
# What each of the other ODEs changes in the true one.
OTHER_ODES = {
    "gradient_flow": "its limit for small γ_eff, which has no variance term",
    "variance": "its limit for large γ_eff, which has no learning term",
    "mean_field": "its mean field, the limit for small γ_eff and large p",
    "no_variance": "one with no variance term",
    "doubled": "one with the step of the weights doubled",
    "fixed_variables": "one in which only the overlaps change",
}
_CLOSED, _SAMPLED = "in closed form", "by sampling at scrambled Sobol' points"
_PARTLY_CLOSED = f"partly {_CLOSED} and partly {_SAMPLED}"
# How a factored step is averaged, by the accuracy of its variance term.
_FACTORED_PHRASES = {
    "exact": _CLOSED,
    "bounded": "in closed form, but for an integral over one variable",
}
_SERIES = "by Hermite series and quadrature, on a lattice or at Sobol' points in the variance term"


def _array_text(name: str, array: Array) -> str:
    is_short = array.size <= _MAX_ENTRIES_LISTED
    return f"{name} = {format_value(array)}" if is_short else f"a given {name}"


def _start_phrase(case: Case) -> str:
    """Return what the case's weights began from."""
    start = case.start
    if isinstance(start, Weights):
        return "given weights"
    if isinstance(start, Overlaps):
        if has_bands(start):
            return "overlaps that were given in each band"
        return join(_array_text(name, getattr(start, name)) for name in "QMP")
    description = starts.describe(start)
    text = _START_PHRASES[start.name]
    text += "".join(f" ({x} = {description[x]})" for x in ("draw", "scale") if x in description)
    text += ", rescaled to the length √d" if case.model.spherical else ""
    P = case.teacher_overlaps
    is_identity = np.array_equal(P, np.eye(len(P)))
    return f"{text}, with {'P the identity' if is_identity else _array_text('P', P)}"


def _signal_exponent(case: Case) -> float | None:
    """Return the exponent by which a power law spreads the fixed vectors w* over its bands."""
    is_spread = case.start.P is None or case.start.P.ndim == 2  # Else the start gives each band.
    if not (is_spread and case.model.spectrum and spectrum.is_power_law(case.model.spectrum)):
        return None
    return float(spectrum.describe(case.model.spectrum)["teacher_exponent"])


def _first_values_phrase(case: Case) -> str:
    """Return what the variables began from, or "" if the model's own lines already say that."""
    given = case.start.variables
    if not case.model.equations:
        return _array_text("a", given["a"]) if "a" in given else "a = 1"
    phrases = [f"{_array_text(name, given[name])} in place of {name}(0)" for name in given]
    return join(phrases) if phrases else ""


def _start_sentences(cases: Sequence[Case]) -> Iterator[str]:
    yield f"The weights w began from {'; or from '.join(dict.fromkeys(map(_start_phrase, cases)))}."
    if exponents := [x for x in map(_signal_exponent, cases) if x is not None]:
        yield (
            "Eigenvalue i times the square of coordinate i of w* fell as a power of i, with the "
            f"exponent {format_values(-x for x in exponents)}"
            f"{in_some_cases(len(exponents), len(cases))}."
        )
    if phrases := [phrase for phrase in map(_first_values_phrase, cases) if phrase]:
        yield f"The start had {join(phrases, 'or')}{in_some_cases(len(phrases), len(cases))}."


def _run_sentences(results: Sequence[Result]) -> Iterator[str]:
    """Yield the sentences on each engine's runs, and on any that diverged."""
    cases = [result.case for result in results]
    algorithm = "the algorithm" if any(case.model.equations for case in cases) else "SGD"
    by_engine: dict[str, list[Case]] = {}
    for case in cases:
        by_engine.setdefault(_ENGINE_PHRASES[case.engine].format(algorithm), []).append(case)
    for engine, its_cases in by_engine.items():
        count = "one case" if len(its_cases) == 1 else f"each of {len(its_cases):,} cases"
        d = format_values(case.d for case in its_cases)
        seeds = format_values(case.seeds for case in its_cases)
        horizon = format_values(float(f"{case.time[-1]:.3g}") for case in its_cases)
        until = ""
        if levels := [str(x.passage) for x in its_cases if x.passage and x.passage.stop]:
            only_some = in_some_cases(len(levels), len(its_cases))
            level = f" to {levels[0]}" if len(set(levels)) == 1 else ""
            until = f"until a first passage{level}{only_some} or "
        yield (
            f"In {count}, with d = {d}, the number of independent runs was {seeds}. They went on "
            f"{until}up to t = {horizon}, and were made by {engine}."
        )
    if diverged := sum(result.diverged for result in results):
        total = sum(case.seeds for case in cases)
        yield f"Of the {total:,} runs, {diverged:,} diverged, and none was left out."


def _averaging_phrase(model: Model) -> str:
    """Return how this version of the solver takes the means in the model's true ODE."""
    graph = graph_of(model)
    match step_means.step_method(graph):
        case "closed":
            return _CLOSED
        case "factored":
            activations = recognition.activations_of(graph)
            averages = best_averages(*activations, model.k, perturbation=0, threads=1)
            return _FACTORED_PHRASES.get(averages.variance_accuracy, _SERIES)
    if step_means.step_integrand(model).is_cubic:
        return "by a quadrature that is exact for them"
    is_partly_closed = step_means.closed_beside_samples(graph, has_variance=True) is not None
    return _PARTLY_CLOSED if is_partly_closed else _SAMPLED


def _measure_phrase(case: Case, name: str) -> str:
    """Return how this version of the code takes the mean of the case's measure of this name."""
    activations = recognition.activations_of(graph_of(case.model))
    match method_for(case.model, name, case.teacher_overlaps):
        case "evaluated":
            return "directly"
        case "sampled":
            return _SAMPLED
        case ClosedMeasure(rest=rest):
            return _CLOSED if rest == ZERO else _PARTLY_CLOSED
        case recognition.SquaredCombination() if has_exact_correlation(*activations):
            return _CLOSED
    return "by Hermite series and quadrature"


def _measure_sentence(cases: Sequence[Case]) -> str:
    """Return the sentence on how the risk and any other measures were computed."""
    phrases: dict[str, list[str]] = {}
    for case in {(case.model, case.teacher_overlaps.tobytes()): case for case in cases}.values():
        for name in measure_names(case.model):
            phrases.setdefault(name, []).append(_measure_phrase(case, name))
    names: dict[str, list[str]] = {}
    for name, its_phrases in phrases.items():
        subject = "the risk" if name == "risk" else f"the mean of {name}"
        names.setdefault(join(its_phrases, "or, in other cases,"), []).append(subject)
    clauses = "; and ".join(f"{join(subjects)} {phrase}" for phrase, subjects in names.items())
    return f"From each recorded state, we computed {clauses}."


def _ode_sentences(results: Sequence[Result], has_current_numerics: bool) -> Iterator[str]:
    """Yield the sentences on the true ODE, on how it was solved, and on any others."""
    solved = [result for result in results if result.case.is_checked]
    if not solved:
        return
    cases = [result.case for result in solved]
    models = list(dict.fromkeys(case.model for case in cases))
    unknowns = ["Q", "M", *(name for case in cases for name in case.compared_variables)]
    where = " in each band of the spectrum" if all(model.spectrum for model in models) else ""
    subject = "We" if len(solved) == len(results) else f"In {len(solved):,} of the cases, we"
    start = "each run's own" if any(case.has_random_start for case in cases) else "the same"
    error = max(result.solver_error for result in solved)
    yield (
        f"{subject} solved the ODE of {join(unknowns)}{where}, from {start} start, with an "
        f"estimated numerical error of at most {error:.1e}."
    )
    if any(model.inputs != "gaussian" for model in models):
        yield "That ODE is the one for normal inputs with the same covariance."
    if has_current_numerics:
        phrases = dict.fromkeys(map(_averaging_phrase, models))
        yield f"Its means over a sample were taken {'; in other cases, '.join(phrases)}."
    yield (
        "A run's error is its largest distance from that solution, in any entry of Q and M and at "
        "any time."
    )
    names = dict.fromkeys(name for result in results for name in result.case.odes)
    if limits := [OTHER_ODES[name] for name in names if name in odes.LIMITS]:
        yield f"Beside that ODE, we solved {'; and '.join(limits)}."
    if controls := [OTHER_ODES[name] for name in names if name in odes.CONTROLS]:
        yield f"As controls, we solved ODEs that are wrong on purpose: {join(controls)}."


def _statistics_sentences(analyses: int) -> Iterator[str]:
    """Yield the sentences on intervals and verdicts, for claims judged at most so many times."""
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


def paragraph(
    results: Sequence[Result], has_claims: bool, provenance: Mapping[str, Any] | None = None
) -> str:
    """Return the paragraph of methods, which explains the statistics if the study `has_claims`.

    `provenance` is the store's record of the code that made the results. The paragraph says how
    means were taken only if that code had the current version of the numerics, since earlier
    versions took them in other ways.
    """
    cases = [result.case for result in results]
    has_current_numerics = provenance is not None and provenance["numerics"] == NUMERICS
    sentences = [
        *model_text.sentences(list(dict.fromkeys(case.model for case in cases))),
        *_start_sentences(cases),
        *_run_sentences(results),
        *([_measure_sentence(cases)] if has_current_numerics else []),
        *_ode_sentences(results, has_current_numerics),
    ]
    if any(case.predictions for case in cases):
        sentences.append(
            "Predicted errors are those of the Gaussian limit, which has no free parameter."
        )
    if has_claims:
        sentences += _statistics_sentences(max(case.analyses for case in cases))
    version = f" {provenance['versions']['sgdlimit']}" if provenance else ""
    return " ".join([*sentences, f"All of this was computed with sgdlimit{version}."])
