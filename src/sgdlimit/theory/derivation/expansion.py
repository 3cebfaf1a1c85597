"""The expansion of a model's lines for printing, which differs from the solver's in two ways.

A constant such as √6 or log(2) stays a factor of its own, so that it can be printed exactly. And a
line with nothing for the rules to reach, such as the gradient through a softmax, stays whole.
"""

from sgdlimit.problem.formulas import algebra, arrays, structural
from sgdlimit.problem.formulas.tree import Formula, nodes
from sgdlimit.problem.language.graph import Graph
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

    def entries(self, formula: Formula) -> list[Polynomial]:
        if not self._stays_whole(formula):
            return super().entries(formula)
        return [*map(self._whole, structural.entries(formula))]

    def _stays_whole(self, formula: Formula) -> bool:
        """Return whether a formula is printed as it stands, and is not multiplied out.

        It is if the rules reach none of its terms, and some function in it reads several of the
        sample's numbers, as a softmax does. So a sum of tanh units is still multiplied out.
        """
        trial = Expansion(self.graph)
        try:
            if any(term.is_reached for entry in trial.entries(formula) for term, _ in entry):
                return False
        except TooLargeError:
            if not any(map(self._joins_several, trial.factors.formulas.items)):
                raise
        return any(map(self._joins_several, trial.factors.formulas.items))

    def _joins_several(self, factor: Formula) -> bool:
        """Return whether a factor reads more than one of the sample's numbers."""
        leaves = (x for x in nodes([factor]) if x.size == 1 and symbol_and_place(x))
        return sum(leaf.symbols <= self._sample_names for leaf in leaves) > 1

    def _whole(self, entry: Formula) -> Polynomial:
        """Return an entry as one term, whose factors are unreached unless no sample changes
        them."""
        coefficient, factors = algebra.factors(entry, self._sample_names)
        term = self.factors.state_factor(coefficient)
        for factor in factors:
            term *= self.factors.formula_factor(Kind.UNREACHED, factor)
        return term
