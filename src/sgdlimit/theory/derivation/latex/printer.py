"""Writing one expression in LaTeX that needs only amsmath, and that MathJax renders too.

A name that is an identifier is the user's or the manual's, and stays text. Any other name is one
that this package has made up, and is already LaTeX.
"""

import re
from typing import Any

import sympy
from sympy import Expr
from sympy.printing.latex import LatexPrinter

from sgdlimit.theory.derivation.latex.indices import Index, Mean, Unit, leaves, name_of

_GREEK = re.compile(
    "alpha|beta|epsilon|zeta|eta|iota|kappa|mu|nu|rho|tau|chi|Pi|"
    "[Gg]amma|[Dd]elta|[Tt]heta|[Ll]ambda|[Xx]i|[Ss]igma|[Uu]psilon|[Pp]hi|[Pp]si|[Oo]mega"
)
_FUNCTION_NAMES = {
    "teacher_sigma": r"\sigma_{*}",
    "asin": r"\arcsin",
    "acos": r"\arccos",
    "atan": r"\arctan",
    "Heaviside": r"\operatorname{step}",
}
_MAX_NUMERATOR_PARTS = 20  # A sum with more stands after its fraction, where a row can break it.
MEAN = r"\operatorname{E}"
BAND_MARK = "^{(band)}"  # In an array's name, it stands for the first subscript, in brackets.


def _letter(name: str) -> str | None:
    return (
        rf"\{name}" if _GREEK.fullmatch(name) else name if re.fullmatch("[A-Za-z]", name) else None
    )


def name_in_latex(name: str, subscript: str = "") -> str:
    """Return a name with any subscript. Two identifiers never look the same."""
    if name.isidentifier():
        head, _, tail = name.partition("_")
        letter = _letter(head)
        if letter and name == head:
            name = letter
        elif letter and tail == "star":
            name = f"{letter}^{{*}}"
        elif letter and re.fullmatch("[A-Za-z]{2,}", tail):
            return rf"{letter}_{{\mathrm{{{tail}}}{subscript and ','}{subscript}}}"
        else:
            name = r"\mathrm{" + name.replace("_", r"\_") + "}"
    name = name.removesuffix("{}")  # Those braces only mark a letter as one of our own.
    return f"{name}_{{{subscript}}}" if subscript else name


def signed(term: Expr) -> tuple[bool, Expr]:
    """Return whether a term has a minus sign, and the term without it."""
    coefficient, factors = term.as_coeff_mul()
    numbers = [x for x in (coefficient, *factors) if x.is_Number]
    if not sympy.Mul(*numbers).is_negative:
        return False, term
    others = [x for x in factors if not x.is_Number]
    size = -sympy.Mul(*numbers)
    return True, sympy.Mul._from_args([size] * (size != 1) + others)


def terms_in_order(total: Expr) -> list[Expr]:
    """Return a sum's terms, with fields first, then numbers, then by the powers of symbols. If it
    can, a positive term leads."""

    def rank(term: Expr) -> tuple[int, bool]:
        powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(term))
        degree = max([1, *(int(n) for x, n in powers if x.is_Symbol and n.is_Integer)])
        is_field = any(name_of(x) in "hz" for x in leaves(term) & {*sympy.Mul.make_args(term)})
        return (-1 if is_field else 0 if term.is_number else degree), signed(term)[0]

    terms = sorted(sorted(total.args, key=sympy.default_sort_key), key=rank)
    leader = next((term for term in terms if not signed(term)[0]), terms[0])
    if rank(leader)[0] <= max(rank(terms[0])[0], 1):
        terms.insert(0, terms.pop(terms.index(leader)))
    return terms


def _is_short_polynomial(total: Expr) -> bool:
    parts = [*sympy.preorder_traversal(total)]
    is_tall = (x.is_Function or (x.is_Pow and not x.exp.is_positive) for x in parts)
    return len(parts) <= _MAX_NUMERATOR_PARTS and not any(is_tall) and not total.has(sympy.Sum)


def factors_in_order(term: Expr) -> tuple[Expr, list[Expr]]:
    """Split a product into a plain fraction, and the larger factors that are written after it."""

    def rank(factor: Expr) -> int:
        base, exponent = factor.as_base_exp()
        if not (exponent.is_Integer and exponent > 0):
            return 2 if isinstance(factor, sympy.exp) else 0
        if base.is_Add and is_quotient and _is_short_polynomial(base):
            return 0
        ranks = {sympy.KroneckerDelta: 0, sympy.Function: 2, sympy.Add: 1, sympy.Sum: 3}
        return next((number for kind, number in ranks.items() if isinstance(base, kind)), 0)

    factors = sorted(sympy.Mul.make_args(term), key=sympy.default_sort_key)
    is_quotient = any(x.is_Pow and x.exp.is_negative and not x.is_number for x in factors)
    larger = sorted(filter(rank, factors), key=lambda x: (rank(x), x.has(sympy.Sum)))
    return sympy.Mul(*(x for x in factors if not rank(x))), larger


def _quotient(numerator: str, denominator: str) -> str:
    return numerator if denominator == "1" else rf"\frac{{{numerator}}}{{{denominator}}}"


class Printer(LatexPrinter):  # type: ignore[misc]
    """SymPy's printer, with the notation of the field. Calling it prints an expression."""

    def __init__(self) -> None:
        super().__init__({"inv_trig_style": "full", "ln_notation": True})
        self._texts: dict[Expr, str] = {}

    def __call__(self, expression: Expr) -> str:
        if expression not in self._texts:
            self._texts[expression] = self._print(expression)
        return self._texts[expression]

    def _print_Symbol(self, symbol: Expr, style: str = "plain") -> str:
        if isinstance(symbol, Unit | Index):  # These are printed only to measure them.
            return "j"
        return name_in_latex(symbol.name)

    _print_Dummy = _print_Symbol

    def _print_Indexed(self, entry: Expr) -> str:
        name, parts = name_of(entry), [*map(self, entry.indices)]
        if BAND_MARK in name:
            name = name.replace(BAND_MARK, f"^{{({parts.pop(0)})}}")
        are_plain = all(re.fullmatch("[a-z]'*", x) for x in parts) or all(
            re.fullmatch(r"\d", x) for x in parts
        )
        return name_in_latex(name, ("" if are_plain else ",").join(parts))

    def _print_KroneckerDelta(self, delta: Expr, exp: str | None = None) -> str:
        return rf"\delta_{{{' '.join(map(self, delta.args))}}}"  # It is its own power.

    def _print_DistinctCount(self, count: Expr) -> str:
        return rf"|\{{{','.join(map(self, count.args))}\}}|"

    def _print_Rate(self, rate: Expr) -> str:
        return rf"\frac{{\mathrm{{d}} {self(rate.args[0])}}}{{\mathrm{{d}} \alpha}}"

    def _print_Float(self, number: Expr) -> str:
        digits, _, exponent = f"{float(number):.12g}".partition("e")
        return rf"{digits} \cdot 10^{{{int(exponent)}}}" if exponent else digits

    def _print_Exp1(self, number: Expr, exp: str | None = None) -> str:
        return r"\mathrm{e}"

    def bracketed(self, expression: Expr, brackets: str = "()") -> str:
        text, left, right = self(expression), brackets[0], brackets[1]
        is_tall = any(command in text for command in (r"\frac", r"\sum", r"\int", r"\sqrt"))
        return rf"\left{left}{text}\right{right}" if is_tall else f"{left}{text}{right}"

    def function_name(self, call: Expr) -> str:
        name: str = call.func.__name__
        if isinstance(call, Mean):
            return MEAN
        stem = name.rstrip("'")
        if stem.isidentifier() and not _letter(stem) and stem not in _FUNCTION_NAMES:
            return r"\operatorname{" + stem.replace("_", r"\_") + "}" + name[len(stem) :]
        return (_FUNCTION_NAMES.get(stem) or name_in_latex(stem)) + name[len(stem) :]

    def _print_Function(self, call: Expr, exp: str | None = None) -> str:
        if call.func.__name__ == "abs":
            return rf"\left|{self(call.args[0])}\right|"
        brackets = "[]" if isinstance(call, Mean) else "()"
        if len(call.args) == 1:
            arguments = self.bracketed(call.args[0], brackets)
        else:
            arguments = rf"\left({', '.join(map(self, call.args))}\right)"
        return self.function_name(call) + arguments + (f"^{{{exp}}}" if exp else "")

    _print_exp = _print_ExpBase = _print_sign = _print_erf = _print_Function

    def _print_Mean(self, mean: Expr) -> str:
        """Print a mean. If each factor reads one variable, they stand in those variables' order."""
        factors = sympy.Mul.make_args(mean.args[0])
        if not all(
            re.fullmatch(r".*u}?_\{\d\}", " ".join(map(name_of, leaves(x)))) for x in factors
        ):
            return self._print_Function(mean)
        in_turn = sorted(factors, key=lambda factor: [*map(name_of, leaves(factor))])
        return MEAN + "[" + r" \, ".join(map(self, in_turn)) + "]"

    def _print_Heaviside(self, call: Expr, exp: str | None = None) -> str:
        return self.function_name(call) + self.bracketed(call.args[0])

    def sum_sign(self, total: Expr) -> str:
        return rf"\sum_{{{','.join(sorted(map(self, total.variables)))}}}"

    def _print_Sum(self, total: Expr) -> str:
        summand = total.function
        return f"{self.sum_sign(total)} {(self.bracketed if summand.is_Add else self)(summand)}"

    def _print_Add(self, total: Expr, order: Any = None) -> str:
        terms = map(signed, terms_in_order(total))
        text = " ".join(f"{'-' if is_negative else '+'} {self(x)}" for is_negative, x in terms)
        return text.removeprefix("+ ")

    def needs_brackets(self, factor: Expr, is_last: bool) -> bool:
        return bool(factor.is_Add or (isinstance(factor, sympy.Sum) and not is_last))

    def _print_Mul(self, term: Expr) -> str:
        is_negative, term = signed(term)
        fraction, larger = factors_in_order(term)
        texts = [
            (self.bracketed if self.needs_brackets(x, x is larger[-1]) else self)(x) for x in larger
        ]
        if fraction != 1 or not larger:
            texts.insert(0, self._fraction(fraction))
        return "- " * is_negative + r" \, ".join(texts)

    def _side(self, factors: list[Expr], last: str = "") -> str:
        """Print one side of a fraction: numbers, Greek letters, the others, and then `last`."""

        def rank(factor: Expr) -> tuple[bool, bool, bool, bool, str]:
            base = factor.as_base_exp()[0]
            is_greek = base.is_Symbol and bool(_GREEK.fullmatch(base.name))
            return not factor.is_Number, not factor.is_number, not is_greek, base.is_Add, self(base)

        factors = sorted((x for x in factors if x != 1), key=rank)
        are_many = len(factors) + bool(last) > 1
        texts = [
            self.bracketed(x) if are_many and self.needs_brackets(x, False) else self(x)
            for x in factors
        ]
        text, *rest = [*texts, *filter(None, [last])] or ["1"]
        for part in rest:
            is_word = part.startswith(r"\mathrm") or r"\mathrm" in text.rsplit(" ", 1)[-1]
            text += (r" \cdot " if part[0].isdigit() else r" \, " if is_word else " ") + part
        return text

    def _fraction(self, fraction: Expr) -> str:
        """Print a product as one fraction, in which the square roots of each side are one."""
        number, others = fraction.as_coeff_Mul(rational=True)
        above, below, above_roots, below_roots = (list[Expr]() for _ in range(4))
        for factor in sympy.Mul.make_args(others):
            base, exponent = factor.args if factor.is_Pow else (factor, sympy.S.One)
            if exponent == sympy.S.Half and base.is_Integer and number.q % base == 0:
                number, exponent = number * base, -exponent  # √2/2 is 1/√2.
            if exponent in (sympy.S.Half, -sympy.S.Half):
                (above_roots if exponent > 0 else below_roots).append(base)
            elif exponent.is_Rational and exponent < 0:
                below.append(base**-exponent)
            else:
                above.append(factor)
        above.append(sympy.Integer(number.p))
        below.append(sympy.Integer(number.q))

        def root(factors: list[Expr]) -> str:
            return rf"\sqrt{{{self._side(factors)}}}" if factors else ""

        if above_roots and below_roots and self._side(below) == "1":
            radicand = _quotient(self._side(above_roots), self._side(below_roots))
            return self._side(above, rf"\sqrt{{{radicand}}}")
        return _quotient(self._side(above, root(above_roots)), self._side(below, root(below_roots)))

    def _print_Pow(self, power: Expr) -> str:
        base, exponent = power.args
        if exponent.is_Rational and exponent < 0:
            return self._fraction(power)
        if exponent == sympy.S.Half:
            return rf"\sqrt{{{self(base)}}}"
        is_leaf = isinstance(base, sympy.Symbol | sympy.Indexed) and "^" not in self(base)
        is_bare = is_leaf or base is sympy.pi or (base.is_Integer and base > 0)
        is_call = isinstance(base, sympy.Function) and self(base)[-1] in ")]|"
        return f"{(self if is_bare or is_call else self.bracketed)(base)}{self.exponent(exponent)}"

    def exponent(self, exponent: Expr) -> str:
        return f"^{{{exponent if exponent.is_Rational else self(exponent)}}}"
