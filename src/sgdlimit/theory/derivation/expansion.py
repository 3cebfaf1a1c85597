"""The expansion of a model's lines for printing, which differs from the solver's in two ways.

A constant such as √6 or log(2) stays a factor of its own, so that it can be printed exactly. And a
line with nothing for the rules to reach, such as the gradient through a softmax, stays whole.
"""

from sgdlimit.problem.formulas import algebra, arrays, structural
from sgdlimit.problem.formulas.tree import Formula, nodes
from sgdlimit.problem.language.graph import MEAN_EIGENVALUE, Graph
from sgdlimit.theory.derivation.simple_fractions import simple_fraction
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.factors import Factors, symbol_and_place
from sgdlimit.theory.means.closed_forms.terms import Kind, Polynomial, Term, TooLargeError, single

_MAX_DENOMINATOR = 100  # Products of finer fractions could not be told from their floats.


class _ExactFactors(Factors):
    def state_factor(self, formula: Formula) -> Polynomial:
        if arrays.is_constant(formula):
            fraction = simple_fraction(arrays.constant_value(formula))
            if fraction is None or fraction.denominator > _MAX_DENOMINATOR:
                return single(Term(state_factors=(self.formulas.number(formula),)))
        return super().state_factor(formula)


class PrintedExpansion(Expansion):
    """An `Expansion` whose terms are to be printed."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.factors = _ExactFactors(graph.p + graph.k)
        self._random_names = graph.random_inputs - {MEAN_EIGENVALUE.name}

    def entries(self, formula: Formula) -> list[Polynomial]:
        if not self._stays_whole(formula):
            return super().entries(formula)
        return [*map(self._whole, structural.entries(formula))]

    def _stays_whole(self, formula: Formula) -> bool:
        """Return whether the rules reach no term of a formula, and the terms also join several of
        the sample's numbers in one function. A sum of tanh units is still multiplied out."""
        trial = Expansion(self.graph)
        try:
            if any(term.is_reached for entry in trial.entries(formula) for term, _ in entry):
                return False
        except TooLargeError:
            if not any(map(self._joins_several, trial.factors.formulas.items)):
                raise
        return any(map(self._joins_several, trial.factors.formulas.items))

    def _joins_several(self, factor: Formula) -> bool:
        leaves = (x for x in nodes([factor]) if x.size == 1 and symbol_and_place(x))
        return sum(leaf.symbols <= self._random_names for leaf in leaves) > 1

    def _whole(self, entry: Formula) -> Polynomial:
        """Return an entry as one term, with any factor such as γ that no sample changes apart."""
        coefficient, factors = algebra.factors(entry, self._random_names)
        term = self.factors.state_factor(coefficient)
        for factor in factors:
            term *= self.factors.formula_factor(Kind.UNREACHED, factor)
        return term
