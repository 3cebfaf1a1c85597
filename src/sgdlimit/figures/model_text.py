"""The sentences of the paragraph of methods that say which models a study ran.

A model's *keys*, such as `loss` or `momentum`, are its arguments. They stand for equations, or
*lines*, which the user's own may replace. A model with no lines of its own is a two-layer network,
and is described in words. Any other is described by its lines *in force*, which a step or a record
reads, and by the meaning that each name has in the model's *graph*. Such a model need not have a
label or a teacher, so its sentences speak only of trained vectors w and fixed vectors w*.
"""

from collections.abc import Callable, Iterator, Sequence
from string import Formatter
from typing import Any

from sgdlimit.figures.wording import format_values, in_some_cases, join
from sgdlimit.problem.formulas.shapes import D_AXIS
from sgdlimit.problem.keys import spectrum
from sgdlimit.problem.language import listing
from sgdlimit.problem.language.equations import graph_of, is_own_input, parameter_values, tables_of
from sgdlimit.problem.language.expansion import FIELDS, TEACHER_FIELD
from sgdlimit.problem.language.order import names_read
from sgdlimit.problem.model import Model

_MAX_BANDS_LISTED = 6
_COORDINATES = {
    "gaussian": "standard normal",
    "rademacher": "±1 with equal chances",
    "uniform": "uniform with the mean 0 and the variance 1",
}
_READOUTS = {"mean": "the mean", "sum": "the sum", "sqrt": "1/√p times the sum"}
_LOSSES = {
    "square": "the square loss (y − f)²/2",
    "correlation": "the correlation loss −y·f",
    "logistic": "the logistic loss ln(1 + exp(f)) − y·f",
}
# What each built-in name means, unless the model has its own line or parameter of that name.
_MEANINGS = {
    "input": "each input() is a fresh vector, and input(n) has n of them as its rows",
    "zeta": "zeta is a standard normal",
    "normal": "each normal() is a new standard normal, or an array of them",
    "uniform": "each uniform() is a new uniform number from 0 to 1, or an array of them",
    "bernoulli": "each bernoulli(q) is a new draw that is 1 with the chance q, and otherwise 0",
    "categorical": "each categorical(q) is a new one-hot vector, with chances in proportion to q",
    "xx": "xx is |x|²/d, or holds the products of several inputs over d",
    "norm2": "norm2 holds each |w|²/d",
    "alpha": "alpha is α",
    "step": "step is Heaviside's function",
    "grad": "grad(u, v) is the gradient of u in v",
}


def _sentence(models: Sequence[Model], template: Callable[[Model], str]) -> Iterator[str]:
    """Yield one sentence that joins the clauses which `template` gives for the models.

    Models with the same clause share it, and there is no sentence if every clause is "". In a
    clause, the name of a key in braces stands for the values that it takes in those models.
    """
    alike: dict[str, list[Model]] = {}
    for model in models:
        if text := template(model):
            alike.setdefault(text, []).append(model)
    clauses = []
    for text, group in alike.items():
        keys = (name for _, name, _, _ in Formatter().parse(text) if name)
        clauses.append(text.format_map({name: _format_key(group, name) for name in keys}))
    if clauses:
        sentence = "; in other cases, ".join(clauses)
        qualifier = in_some_cases(sum(map(len, alike.values())), len(models))
        yield f"{sentence[0].upper()}{sentence[1:]}{qualifier}."


def _format_key(models: Sequence[Model], name: str) -> str:
    """Return the values that the models give this key, as text."""
    return format_values(getattr(model, name) for model in models)


# What every model has


def _spectrum_text(given: spectrum.Spectrum) -> str:
    """Return what the eigenvalues of a spectrum are, unless it is a power law."""
    description = spectrum.describe(given)
    values = description["values"]
    if len(values) > _MAX_BANDS_LISTED:
        return f"from {format_values(values)} in {len(values):,} bands"
    shares = description.get("shares")
    sizes = f"the shares {format_values([shares])}" if shares else "equal shares"
    return f"{format_values([values])} on {sizes} of the coordinates"


def _input_sentences(models: Sequence[Model], subject: str) -> Iterator[str]:
    """Yield the sentences on the law of the random vector that `subject` names."""

    def template(model: Model) -> str:
        text = f"{subject} had d independent coordinates, each {_COORDINATES[model.inputs]}"
        if model.spectrum is None:
            return text
        return f"{text} times the square root of an eigenvalue of its covariance Σ"

    yield from _sentence(models, template)
    spectra = [model.spectrum for model in models if model.spectrum]
    if laws := [spectrum.describe(x) for x in spectra if spectrum.is_power_law(x)]:
        exponents = format_values(-law["exponent"] for law in laws)
        ratios = format_values(round(law["ratio"], 2) for law in laws)
        yield (
            f"Eigenvalue i was a power of i with the exponent {exponents}, scaled to the mean 1"
            f"{in_some_cases(len(laws), len(models))}. The eigenvalues were averaged over bands, "
            f"each of which ended near {ratios} times the i of the last."
        )
    if listed := [_spectrum_text(x) for x in spectra if not spectrum.is_power_law(x)]:
        only_some = in_some_cases(len(listed), len(models))
        yield f"The eigenvalues were {'; or '.join(dict.fromkeys(listed))}{only_some}."


def _step_option_sentences(models: Sequence[Model]) -> Iterator[str]:
    """Yield the sentences on batches, momentum and the sphere, which the lines do not show."""
    batch = "each step was the mean of those for a batch of {batch} new samples"
    momentum = "the steps of the weights had the momentum {momentum}"
    sphere = "each w was rescaled to the length √d after every step"
    yield from _sentence(models, lambda model: batch if model.batch > 1 else "")
    yield from _sentence(models, lambda model: momentum if model.momentum else "")
    yield from _sentence(models, lambda model: sphere if model.spherical else "")


def _overlaps_and_time_sentences(models: Sequence[Model]) -> Iterator[str]:
    def template(model: Model) -> str:
        products = "wᵀΣw/d, wᵀΣw*/d and w*ᵀΣw*/d" if model.spectrum else "w·w/d, w·w*/d and w*·w*/d"
        return f"the overlaps Q, M and P hold {products} for all pairs of such vectors"

    yield from _sentence(models, template)
    yield "After α·d samples, the time is t = α·max(γ_eff, γ_eff²)."


# Models with no lines of their own


def _label_template(model: Model) -> str:
    if not model.target:
        activation = "the activation {teacher_activation}, " if model.teacher_activation else ""
        second_layer = "{teacher_second}" if model.teacher_second else "1"
        noise = "plus normal noise of variance Δ = {noise}" if model.noise else "with no noise"
        return (
            "the label y was the output of a teacher of that form (with the width k = {k}, "
            f"{activation}the weights w* and the second layer {second_layer}), {noise}"
        )
    text = "the label y was {target}"
    text += " plus the noise √Δ·zeta, with Δ = {noise}" if model.noise else ""
    text += ", where z1, z2, … are the products w*·x/√d with the fixed vectors w* (k = {k})"
    if model.noise or "zeta" in graph_of(model).lines["y0"].symbols:
        text += ", and zeta is a standard normal"
    return text


def _training_template(model: Model) -> str:
    gradient = f"times the gradient of {_LOSSES[model.loss]}"
    if not model.gamma:
        return f"each step subtracted {{gamma_second}}/d {gradient} from a, while w was fixed"
    text = f"each step subtracted γ {gradient} from the weights w"
    if model.gamma_second:
        return text + ", and {gamma_second}/d times its gradient from a"
    return text + ", while a was fixed"


def _decay_template(model: Model) -> str:
    text = "each step first multiplied every trained weight by 1 − λ/d, with λ = {weight_decay}"
    return text if model.weight_decay else ""


def _risk_template(model: Model) -> str:
    prediction = "sigmoid(f)" if model.loss == "logistic" else "f"
    label = "the label without that noise" if model.noise else "the label"
    return f"the risk is the mean squared gap between {prediction} and {label}"


def _network_sentences(models: Sequence[Model]) -> Iterator[str]:
    """Yield the sentences on models that have no lines of their own."""
    yield (
        f"We studied one-pass SGD in a two-layer network with the width p = "
        f"{_format_key(models, 'p')}, and the activation σ = {_format_key(models, 'activation')}."
    )
    yield from _sentence(
        models,
        lambda model: (
            f"its output f was {_READOUTS[model.readout]} of a·σ(w·x/√d) over its units, each of "
            "which has the weights w and a weight a in the second layer"
        ),
    )
    yield from _input_sentences(models, "each new input x")
    for template in _label_template, _training_template, _decay_template:
        yield from _sentence(models, template)
    yield from _step_option_sentences(models)
    schedule = "the learning rates were multiplied by {schedule}"
    yield from _sentence(models, lambda model: schedule if model.schedule else "")
    yield from _sentence(models, _risk_template)
    gamma, effective = _format_key(models, "gamma"), _format_key(models, "gamma_eff")
    yield f"The learning rate was γ = {gamma}, and the effective one γ_eff = {effective}."


# Models with lines of their own


def _defined_names(model: Model) -> set[str]:
    """Return the names of the model's lines, variables and parameters."""
    graph = graph_of(model)
    return {*graph.lines, *graph.first_values, *(model.parameters or ())}


def _names_with_fixed_meanings(model: Model) -> set[str]:
    """Return the names that the lines read, but which the model does not define."""
    return names_read(graph_of(model).lines) - _defined_names(model)


def is_written_on_vectors(model: Model) -> bool:
    """Return whether any line in force is made of d-vectors, or reads some."""
    graph = graph_of(model)
    has_vector_line = any(D_AXIS in graph.axes(name) for name in graph.lines)
    vector_names = {"W", "W_star", "x", "input", "d"}
    return has_vector_line or not vector_names.isdisjoint(_names_with_fixed_meanings(model))


def _named_values(models: Sequence[Model]) -> Iterator[str]:
    """Yield each number, table and activation that the lines read, with the values that it took."""
    values: dict[str, list[Any]] = {}
    for model in models:
        graph = graph_of(model)
        read = names_read(graph.lines) - {"p", "k"}
        numbers = {
            name: value.item() if value.size == 1 else value
            for name, value in parameter_values(model).items()
        }
        activations = {"teacher_sigma": model.activation} | dict(graph.activations)
        for name, value in (numbers | tables_of(model) | activations).items():
            if name in read:
                values.setdefault(name, []).append(value)
    return (f"{name} was {format_values(taken)}" for name, taken in values.items())


def _input_meanings(model: Model) -> Iterator[str]:
    """Yield what the input x and its fields are, if the lines use them."""
    graph, read = graph_of(model), _names_with_fixed_meanings(model)
    reads_entry_of_z = any(map(TEACHER_FIELD.fullmatch, read))
    reads_input = reads_entry_of_z or graph.step_line == "dw" or not read.isdisjoint({"x", *FIELDS})
    if reads_input and not is_own_input(model):
        text = "scale times a fresh vector" if "scale" in graph.lines else "a fresh vector"
        text += " plus each w*/√d times its entry of shift" * ("shift" in graph.lines)
        yield f"x is the sample's input, which is {text}"
    on_vectors = is_written_on_vectors(model)
    if "h" in read:
        yield "h is x @ W.T" if on_vectors else "h holds each w·x/√d"
    if "z" in read or reads_entry_of_z:
        yield "z is x @ W_star.T" if on_vectors else "z holds each w*·x/√d"
    if reads_entry_of_z:
        yield "z1, z2, … are z at the first w*, at the second, and so on"


def _step_clauses(model: Model) -> Iterator[str]:
    """Yield how a step changes the weights and each variable, in the order in which it does."""
    graph = graph_of(model)
    if graph.step.decay:
        yield "multiplies each w by 1 − decay/d"
    if not is_written_on_vectors(model):
        yield "adds dw·x/√d to each w"
    elif graph.step_line == "dW":
        yield "adds dW/d to W"
    elif is_own_input(model) and len(graph.axes("x")) == 2:
        yield "adds dw.T @ x/d to W"
    else:
        yield "adds outer(dw, x)/d to W"
    yield from (f"adds d{name}/d to {name}" for name in graph.step.changes)


def _meaning_sentences(model: Model) -> Iterator[str]:
    """Yield the sentences on what the names in the model's lines mean."""
    graph, read = graph_of(model), _names_with_fixed_meanings(model)
    meanings = [*_input_meanings(model), *(text for x, text in _MEANINGS.items() if x in read)]
    if is_written_on_vectors(model):
        meanings[:0] = [
            "the rows of W and W_star are the w and the w* over √d",
            "arrays act as in NumPy, where @ is a matrix product",
        ]
    for name in graph.first_values:
        verb = "starts" if name in graph.step.changes else "stays"
        meanings.append(f"{name} {verb} at {name}(0)")
    if meanings:
        yield f"Here {'; '.join(meanings)}."
    if "w" in _defined_names(model):
        yield "The name w has a meaning of its own in those lines, and nowhere else in this text."
    yield f"Each step {join(_step_clauses(model))}."
    if graph.has_schedule:
        yield f"The line schedule multiplies the step {graph.step_line}."


def _line_sentences(models: Sequence[Model], is_first: bool) -> Iterator[str]:
    """Yield the sentences on models with lines of their own. They name no key that those lines do
    not read. `is_first` says whether these sentences open the paragraph."""
    p, k = _format_key(models, "p"), _format_key(models, "k")
    yield (
        f"We {'' if is_first else 'also '}studied a one-pass algorithm in d dimensions, with "
        f"p = {p} trained vector{'s' * (p != '1')} w and k = {k} fixed vector{'s' * (k != '1')} w*."
    )
    yield from _input_sentences(models, "each fresh vector in a sample")
    yield "Equations on one sample defined a step, and the risk as the mean of the line risk."
    by_lines: dict[str, list[Model]] = {}
    for model in models:
        by_lines.setdefault("; ".join(listing.text_lines(model)), []).append(model)
    last_meanings: tuple[str, ...] = ()
    for number, (lines, alike) in enumerate(by_lines.items()):
        yield f"In {'other cases' if number else 'the order computed'}, they were: {lines}."
        if values := list(_named_values(alike)):
            yield f"In those, {'; '.join(values)}."
        meanings = tuple(_meaning_sentences(alike[0]))
        if meanings != last_meanings:
            yield from meanings
        last_meanings = meanings
    yield from _step_option_sentences(models)
    yield f"The effective learning rate was γ_eff = {_format_key(models, 'gamma_eff')}."


def sentences(models: Sequence[Model]) -> Iterator[str]:
    """Yield the sentences that describe these distinct models, and define the overlaps and time."""
    if networks := [model for model in models if not model.equations]:
        yield from _network_sentences(networks)
    if with_lines := [model for model in models if model.equations]:
        yield from _line_sentences(with_lines, is_first=not networks)
    yield from _overlaps_and_time_sentences(models)
