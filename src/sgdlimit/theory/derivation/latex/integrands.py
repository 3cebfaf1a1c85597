"""An expansion into products in which each unit's activation stays whole, as papers write them.

The solver's expansion writes relu(h) as h(1 + sign h)/2, and knows that a mask is its own square.
Both would hide that a committee's terms are one product σ′(h_j) h_l σ(h_m), for all j, l and m. So
here a function of one linear form is a single factor, and so is each unit's mask, which is
its entry of a Bernoulli draw such as dropout's.

A factor is *tangled* if it is neither, and the rules do not reach it, as with a softmax. Sums of
tangled terms stay whole too, since multiplying them out would gain nothing.
"""

import collections
import functools

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import arrays, structural
from sgdlimit.problem.formulas.algebra import ONE, call
from sgdlimit.problem.formulas.entrywise import BERNOULLI
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes, substitute, symbols_in
from sgdlimit.problem.language.graph import Graph
from sgdlimit.theory.derivation.expansion import PrintedExpansion
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.moments import Averaging
from sgdlimit.theory.means.closed_forms.terms import Kind, Polynomial, Term, TooLargeError

_MAX_POWER = 16
_ARITHMETIC = frozenset(["+", "-", "*", "chain", "negative", "/", "^", "stop_gradient"])


def fixed_chances(graph: Graph) -> dict[Symbol, Formula]:
    """Return the chance of each Bernoulli draw whose entries all have the same, which no sample
    changes. A draw is known by the symbol of its uniform numbers."""
    chances: dict[Symbol, set[Formula]] = collections.defaultdict(set)
    for node in nodes(graph.all_formulas):
        if isinstance(node, Call) and node.name == BERNOULLI:
            for uniform in symbols_in([node.operands[1]]):
                chances[uniform] |= {*structural.entries(node.operands[0])}
    return {
        uniform: chance
        for uniform, (chance, *others) in chances.items()
        if not others and chance.symbols.isdisjoint(graph.random_inputs)
    }


def _masks(graph: Graph) -> set[str]:
    """Return the names of the masks. Those are arrays of Bernoulli draws with one fixed chance,
    which are only added and multiplied, and stand inside no function."""
    inside_functions = {
        name
        for node in nodes(graph.all_formulas)
        if isinstance(node, Call) and node.name not in (*_ARITHMETIC, *structural.OPERATIONS)
        for operand in (node.operands[:1] if node.name == BERNOULLI else node.operands)
        for name in operand.symbols
    }
    return {draw.name for draw in fixed_chances(graph) if draw.size > 1} - inside_functions


def _is_quadratic(activation: str) -> bool:
    """Return whether σ is a polynomial of degree 2 or less. Any other is shorter left whole."""
    return 0 < len(activations.coefficients(activation)) <= 3


class WholeUnits(PrintedExpansion):
    """An expansion in which what stays whole is a factor of the kind `UNREACHED`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._masks = _masks(graph)
        self._tangled: set[int] = set()  # The numbers of those factors' formulas.
        self._averaging = Averaging(self.factors)
        self._products = functools.cache(self._as_products)

    def entries(self, formula: Formula) -> list[Polynomial]:
        if any(isinstance(x, Call) and x.name == "category" for x in nodes([formula])):
            self.by_the_rules(formula)  # That finds which outcomes belong to one draw.
        return [*map(self._products, structural.entries(formula))]

    def by_the_rules(self, formula: Formula) -> Polynomial:
        """Return the solver's expansion of a formula's first entry."""
        return Expansion.entries(self, formula)[0]

    def of_one_normal(self, name: str) -> Polynomial:
        """Return the function of this name, at a standard normal, in the rules' factors."""
        return self._averaging.reduced(self.by_the_rules(call(name, self.graph.label_noise)))

    def over_outcomes(self, integrand: Polynomial) -> Polynomial:
        """Return the mean over the discrete draws, in the terms that have no tangled factor."""
        tangled = integrand.part(self._is_tangled)
        others = integrand.part(lambda term: not self._is_tangled(term))
        return tangled + self._averaging.over_outcomes(others)

    def _is_tangled(self, term: Term) -> bool:
        return any(x.kind == Kind.UNREACHED and x.number in self._tangled for x in term.factors)

    def _has_tangled(self, polynomial: Polynomial) -> bool:
        return any(self._is_tangled(term) for term, _ in polynomial)

    def _kept(self, node: Formula, is_tangled: bool) -> Polynomial:
        if is_tangled:
            self._tangled.add(self.factors.formulas.number(node))
        return self.factors.formula_factor(Kind.UNREACHED, node)

    def _as_products(self, node: Formula) -> Polynomial:
        if node.symbols.isdisjoint(self._sample_names):
            return self.factors.state_factor(node)
        products, sigma = self._products, self.graph.activation_of(node)
        match node:
            case Call("+" | "-" as name, (x, y)):
                if self._has_tangled(products(x)) and self._has_tangled(products(y)):
                    return self._kept(node, is_tangled=True)
                return products(x) + products(y) * (1 if name == "+" else -1)
            case Call("*" | "chain", (x, y)):
                return products(x) * products(y)
            case Call("negative" | "stop_gradient" as name, (x,)):
                return products(x) * (-1 if name == "negative" else 1)
            case Call("/", (x, y)) if x != ONE:
                return products(x) * products(call("/", 1, y))
            case Call("^", (x, y)) if 0 < (power := arrays.whole_number(y) or 0) <= _MAX_POWER:
                return functools.reduce(Polynomial.__mul__, [products(x)] * power)
            case Call(name, (x,)) if isinstance(sigma, str) and _is_quadratic(sigma):
                polynomial = activations.derivative(sigma, name.count("'"))
                return products(substitute(polynomial, Symbol("x"), x))
            case Call(name, (_, uniform)) if name == BERNOULLI and uniform.symbols <= self._masks:
                return self._kept(node, is_tangled=False)
        return self._as_function(node)

    def _as_function(self, node: Formula) -> Polynomial:
        """Return any other node: whole, or as the rules write it if its argument is not linear."""
        operands = node.operands if isinstance(node, Call) and node.name != "index" else ()
        if any(map(self._has_tangled, map(self._products, operands))):
            return self._kept(node, is_tangled=True)
        try:
            if isinstance(node, Call) and len(operands) == 1:
                argument = self.by_the_rules(operands[0])
                if not any(term.signs for term, _ in argument):
                    in_one_case = functools.partial(self._of_linear_form, node.name)
                    if (value := self._by_cases(in_one_case, [argument])) is not None:
                        return value
            value = self.by_the_rules(node)
        except TooLargeError:
            return self._kept(node, is_tangled=True)
        reads_a_mask = not node.symbols.isdisjoint(self._masks)
        return value if value.is_reached and not reads_a_mask else self._kept(node, is_tangled=True)

    def _of_linear_form(self, name: str, argument: Polynomial) -> Polynomial | None:
        if self.factors.linear_form(argument) is None:
            return None
        applied = call(name, self.factors.formula(argument))
        if argument.is_random:
            return self._kept(applied, is_tangled=False)
        return self.factors.state_factor(applied)
