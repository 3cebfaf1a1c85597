"""The model of a stored result, which must open even if its lines would be refused today."""

from collections.abc import Mapping
from typing import Any

from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.formulas.tree import Symbol
from sgdlimit.problem.model import Model


class LiteralModel(Model):
    """A model whose lines are taken literally, as they were in version 0.2: none is refused as
    ambiguous, and the default step has only the loss's slope in the fields."""

    is_literal = True


def needs_norm2_gradient(model: Model) -> bool:
    """Return whether the model has the default dw, and a loss with a slope in norm2."""
    lines = (model.equations or "").splitlines()
    if not model.gamma or any(line.startswith(("dw =", "decay =")) for line in lines):
        return False
    return graph_of(model).has_slope("loss", Symbol("norm2", model.p))


def stored_model(keywords: Mapping[str, Any], has_norm2_gradient: bool = False) -> Model:
    """Return the model that a result was made with. `has_norm2_gradient` says whether its default
    step followed the loss's slope in norm2."""
    try:
        model = Model(**keywords)
    except ValueError:
        return LiteralModel(**keywords)
    is_changed = needs_norm2_gradient(model) and not has_norm2_gradient
    return LiteralModel(**keywords) if is_changed else model
