"""A `rate` study's claims that the error falls as d^(−1/2), and their controls.

A run's *error* is its largest distance from the ODE, in the overlaps Ω = (Q, M) or in a variable
such as a bias. A *family* is a set of cases that differ only in the dimension d, and its *finest*
case has the largest d and so the shortest step δt. The exponent of d is fitted to all families
together and to each alone. A *control* makes the same claim of an ODE that is wrong on purpose, and
must be refuted. The right ODE is named "full", and γ_eff is the effective learning rate.

The theorem is an upper bound in the limit of small steps. So an error that falls faster never
refutes it. One that falls more slowly does so only if the finest steps show that too, and nothing
about their size explains it. docs/verdicts.md gives the rules.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap, expected_errors, expected_seeds, exponents
from sgdlimit.analysis.claims import Claim, judge, pooled_claim, steps_too_long
from sgdlimit.analysis.expected_seeds import PlannedEstimate
from sgdlimit.analysis.exponents import Fit
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import fraction
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.runs import diagnostics
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, gamma_eff, group_by
from sgdlimit.studies.step_structure import has_variance_term, is_sgd_on_a_network

_EXPONENT = -0.5
_ROUNDING_SHARE = 1e-6  # An error below this share of δt·√steps is only rounding.
MAX_LINEAR_SPREAD = 0.01  # Errors with a larger standard deviation are outside the limit's law.
_PREDICTION_MARGIN = 1.05  # An error below this multiple of its prediction has not exceeded it.
_MIN_VISIBLE_GAP = 2  # A wrong ODE can show if it is this many of SGD's errors from the right one.
_MAX_RIGHT_EXPONENT = -0.4  # An exponent of d above this is too far off for a right ODE.
_MAX_NOISELESS_SPREAD = 0.1  # Errors that vary by less than this share of their mean are not noise.
_MIN_BIAS_SIGMAS = 4  # Standard errors by which the runs' mean must miss the ODE to show a bias.
SMALLER_STEPS = "use smaller values of dt"
STRAY_TOO_FAR = f"runs stray too far for the limit's law; {SMALLER_STEPS}, or a lower horizon"


class Subject(NamedTuple):
    """What a claim is about: the overlaps together, Q or M alone, or one variable."""

    claim_name: str
    symbol: str
    blocks: tuple[str, ...]  # The parts of the state in which the error is measured.

    @property
    def is_variable(self) -> bool:
        return self.blocks[0] not in OVERLAPS

    @property
    def tolerance(self) -> float:
        """The exponent's tolerance. It is wider for a variable, whose few entries make its error
        vary more from seed to seed."""
        return 0.05 if self.is_variable else 0.02


_OMEGA = Subject("exponent_d", "Ω", OVERLAPS)


def planned_exponents(
    cases: Sequence[Case], family_of: Callable[[Case], Hashable]
) -> Iterator[PlannedEstimate]:
    """Yield the exponent of d in the smaller of Q and M, whose error varies most, as it is expected
    before any run: for all families together, and for each alone. A family needs only its estimate
    within the tolerance, and not its interval, which is like having twice the tolerance."""

    def exponent(some: Sequence[Case], tolerance: float) -> PlannedEstimate:
        models = (case.model for case in some)
        entries = (min(model.p * (model.p + 1) // 2, model.p * model.k) for model in models)
        spreads = list(map(expected_seeds.error_spread, entries))
        return expected_seeds.slope_in_log_d(some, spreads, tolerance, list(map(family_of, some)))

    yield exponent(cases, _OMEGA.tolerance)
    families: dict[Hashable, list[Case]] = {}
    for case in cases:
        families.setdefault(family_of(case), []).append(case)
    for family in families.values():
        yield exponent(family, 2 * _OMEGA.tolerance)


def wrong_odes(model: Model) -> list[str]:
    """Return the names of the controls' ODEs for this model.

    A step that never moves along an input has no variance term to leave out. In place of that
    control, it gets the ODE that never moves, which is wrong wherever anything does.
    """
    controls = ["no_variance" if has_variance_term(model) else "frozen", "doubled"]
    return controls + ["fixed_variables"] * bool(graph_of(model).step.changes)


def fault_of(ode: str, model: Model) -> str:
    """Return a phrase that says how a control's ODE is wrong, to follow the words "the ODE"."""
    doubled = "γ" if is_sgd_on_a_network(model) else graph_of(model).step_line
    return {
        "no_variance": "without its variance term",
        "frozen": "that stays at its start",
        "doubled": f"with {doubled} doubled",
        "fixed_variables": "with its variables held fixed",
    }[ode]


def leaves_its_ode(results: Results, blocks: Sequence[str] = OVERLAPS) -> bool:
    """Return whether any of these results has more than a rounding error in these blocks. A block
    may be constant, as Q is for one student on the sphere, or nothing may learn."""
    return any(
        result.error(blocks=blocks).mean()
        > _ROUNDING_SHARE * result.case.dt * math.sqrt(result.case.steps[-1])
        for result in results
    )


def finest_pair(family: Results) -> list[Result]:
    """Return the results at the two largest d, with the largest last."""
    return sorted(family, key=lambda result: result.case.d)[-2:]


def _has_no_noise(result: Result, name: str) -> bool:
    """Return whether this variable's error is nearly the same in every run."""
    errors = result.error(blocks=[name])
    rounding = expected_errors.rounding_allowance(result.case, result.ode(name))
    return bool(errors.std() <= _MAX_NOISELESS_SPREAD * errors.mean() + rounding)


def _is_within_a_few_steps(result: Result, name: str) -> bool:
    """Return whether this variable's mean error is no more than a few steps and the solver's own
    error could explain."""
    allowance = expected_errors.variable_allowance(result, name)
    return bool(result.error(blocks=[name]).mean() <= allowance)


def _has_no_rate(family: Results, name: str) -> bool:
    """Return whether a variable has only the errors of rounding and of single steps, which need not
    follow any power of d."""
    return all(
        _has_no_noise(result, name) and _is_within_a_few_steps(result, name) for result in family
    )


def _is_clearly_slower(fit: Fit, subject: Subject) -> bool:
    """Return whether the error falls more slowly than the claim allows. It must do so by twice the
    interval's half-width, since many families are looked at."""
    return fit.value - 2 * fit.half_width > _EXPONENT + subject.tolerance


def _gap(result: Result, ode: str, subject: Subject) -> float:
    """Return the largest distance between a wrong ODE and the right one, or 0 if their numerical
    errors could explain it. For some models a fault changes nothing, and is then no control."""
    names = subject.blocks
    if result.case.is_compact and not subject.is_variable:
        names = ("Q_own", "Q_between", "M")  # With `keep: 0`, only these parts of Q are stored.
    gap = np.max([np.abs(result.ode(name, ode=ode) - result.ode(name)).max() for name in names])
    numerical = sum(result.stated_error(subject.blocks[0], name) for name in ("full", ode))
    return 0.0 if gap <= numerical < np.inf else float(gap)


def _gap_is_visible(family: Results, ode: str, subject: Subject) -> bool:
    """Return whether a wrong ODE is far enough from the right one for these runs to tell them
    apart."""
    coarser, finest = finest_pair(family)
    gap = _gap(finest, ode, subject)
    hidden_below = _MIN_VISIBLE_GAP * finest.error(blocks=subject.blocks).mean()
    if subject.is_variable:  # Its error may fall so fast that a gap shows only at the last d.
        hidden_below = _MIN_VISIBLE_GAP * max(
            coarser.error(blocks=subject.blocks).mean(),
            expected_errors.variable_allowance(finest, subject.symbol),
        )
    return bool(hidden_below <= gap < np.inf and gap > 0)


def _why_overlaps_are_inconclusive(finest: Result) -> str:
    """Return why a slow fall of the overlaps' error does not speak against the theory, or ""."""
    if finest.case.predictions:
        predicted = expected_errors.error_constant(finest).value * math.sqrt(finest.case.dt)
        if finest.error().mean() < _PREDICTION_MARGIN * predicted:
            return f"the error is still rising to its predicted constant; {SMALLER_STEPS}"
    return ""


def _why_variable_is_inconclusive(finest: Result, name: str, exponent: float) -> str:
    """Return why a slow fall of a variable's error does not speak against the theory, or "".

    A wrong ODE would make the error level off, with the runs all on one side of it. `exponent` is
    that of d between the two largest d.
    """
    if _is_within_a_few_steps(finest, name):
        return f"the error in {name} is only what a few steps move it by; {SMALLER_STEPS}"
    swing = np.ptp(finest.ode(name), axis=0).max()  # The widest range of any entry over time.
    is_small = finest.error(blocks=[name]).mean() <= swing * math.sqrt(finest.case.dt)
    # A small error that all runs share may come from a quick change that falls between two steps.
    if is_small and _has_no_noise(finest, name):
        return f"the error in {name} may be that of a jump between two steps; {SMALLER_STEPS}"
    if exponent < _MAX_RIGHT_EXPONENT:
        return f"the error in {name} still falls, and may near its limit slowly; {SMALLER_STEPS}"
    if (count := finest.case.keep) > 1:
        deviations = finest.kept_deviations(name).reshape(count, -1)
        worst = deviations[:, np.abs(deviations.mean(axis=0)).argmax()]
        if abs(worst.mean()) < _MIN_BIAS_SIGMAS * worst.std(ddof=1) / math.sqrt(count):
            return f"the kept runs of {name} lie on both sides of the ODE; {SMALLER_STEPS}"
    return ""


class ClaimsInD:
    """The maker of the claims on the exponent of d. `family_of` gives a case's family, and a family
    with only one d is left out."""

    def __init__(self, family_of: Callable[[Case], Hashable], results: Results) -> None:
        self._family_of = family_of
        self._results = results
        families = group_by(results, lambda case: str(family_of(case)))
        self._families = {label: family for label, family in families.items() if len(family) > 1}
        names = dict.fromkeys(
            name for family in self._families.values() for name in family[0].variables
        )
        self._variables = [Subject(f"exponent_d_{name}", name, (name,)) for name in names]

    def _fit_inputs(
        self, results: Results, subject: Subject, ode: str
    ) -> tuple[list[Case], list[Array], list[Hashable]]:
        """Return three lists with an entry for each result: its case, its seeds' errors, and its
        family."""
        cases = [result.case for result in results]
        errors = [result.error(ode, subject.blocks) for result in results]
        return cases, errors, [self._family_of(case) for case in cases]

    def _fit(self, results: Results, subject: Subject, ode: str) -> Fit:
        """Fit the exponent of d, in the limit of small steps if the results allow that."""
        cases, errors, families = self._fit_inputs(results, subject, ode)
        return exponents.fit_limit(cases, errors, subject.tolerance, families)

    def _fit_at_finest(self, results: Results, subject: Subject, ode: str, whole: Fit) -> Fit:
        """Fit the exponent between each family's two largest d. Any slowing that the `whole` fit
        puts down to finite steps is divided out first."""
        pairs = [
            result
            for family in group_by(results, self._family_of).values()
            for result in finest_pair(family)
        ]
        cases, errors, families = self._fit_inputs(pairs, subject, ode)
        # The whole fit is ln(error) = a + b·ln d + c·√δt, and `correction` is its c.
        step_effects = np.exp(min(whole.correction, 0) * np.sqrt([case.dt for case in cases]))
        fit = exponents.fit_power(cases, list(map(np.divide, errors, step_effects)), families)
        note = "This is between the two largest d, where the error falls more slowly."
        return fit._replace(method=exponents.FINEST, note=note)

    def _claim(self, subject: Subject, results: Results, ode: str = "full") -> Claim:
        """Return the claim on the exponent of d, in the same way for the right ODE and a wrong one.

        The claim is only an upper bound for a variable, and for an error that clearly falls faster.
        """
        fit = self._fit(results, subject, ode)
        # The whole interval must lie below −1/2, and must reach below the tolerance.
        is_faster = fit.value < _EXPONENT - max(fit.half_width, subject.tolerance - fit.half_width)
        if is_faster and subject == _OMEGA:  # Long steps would hide the rate that is asked for.
            families = group_by(results, self._family_of).values()
            second_finest = (finest_pair(family)[0].case for family in families)
            is_faster = not any(steps_too_long([case]) for case in second_finest)
        is_a_bound = subject.is_variable or is_faster
        if fit.value - fit.half_width <= _EXPONENT + subject.tolerance:
            at_finest = self._fit_at_finest(results, subject, ode, fit)
            if _is_clearly_slower(at_finest, subject):  # A wrong ODE may show only there.
                fit = at_finest
        falls = "falls at least as fast as" if is_a_bound else "falls as"
        claim = judge(
            subject.claim_name,
            f"At fixed p and γ_eff, the error in {subject.symbol} {falls} d^(−1/2).",
            fit.resamples,
            results,
            _EXPONENT,
            subject.tolerance,
            reads=subject.blocks,
            bound="upper" if is_a_bound else None,
            fit=fit.method,
            note=fit.note,
        )
        if claim.allows(fit.value) or fit.too_wide is None:
            return claim
        # Finite steps may be why the fit of a bare power is off. The limit's fit was too wide to
        # use, so it becomes a part of the claim, which asks for seeds until it is narrow enough.
        centre = fit.too_wide[0]
        max_width = exponents.MAX_RELATIVE_WIDTH * subject.tolerance
        part = judge("limit", "", fit.too_wide, results, centre, max_width, reads=subject.blocks)
        return replace(claim, parts=[part])

    def _why_inconclusive(self, subject: Subject, claim: Claim, family: Results) -> str:
        """Return why a family's refutation is no evidence against the theory, or "" if it is."""
        coarser, finest = finest_pair(family)
        if claim.measured.value < claim.expected:
            return (
                "the error falls faster than the theorem says, as it does while its terms of "
                f"order δt still matter; {SMALLER_STEPS}"
            )
        if reason := steps_too_long([coarser.case]):
            return reason
        fit = self._fit_at_finest(family, subject, "full", self._fit(family, subject, "full"))
        if not _is_clearly_slower(fit, subject):
            return f"the two largest d do not show that it is off; {SMALLER_STEPS}, or more seeds"
        ode_error = finest.stated_error(subject.blocks[0])
        run_error = finest.error(blocks=subject.blocks).mean()
        if reason := diagnostics.large_ode_error(ode_error, run_error):
            return reason
        if finest.error().std() > MAX_LINEAR_SPREAD:
            return STRAY_TOO_FAR
        if subject.is_variable:
            return _why_variable_is_inconclusive(finest, subject.symbol, fit.value)
        return _why_overlaps_are_inconclusive(finest)

    def _pooled_claim(self, subject: Subject, families: Mapping[str, Results]) -> Claim:
        """Return the claim on all of these families together, which each alone must bear out."""
        claim_of = functools.partial(self._claim, subject)
        return pooled_claim(claim_of, families, functools.partial(self._why_inconclusive, subject))

    def overlaps(self) -> Iterator[Claim]:
        """Yield the claim for Q and M together, and one for each of the two that fluctuates."""
        for subject in _OMEGA, *(Subject(f"exponent_d_{name}", name, (name,)) for name in OVERLAPS):
            moving = {
                label: family
                for label, family in self._families.items()
                if leaves_its_ode(family, subject.blocks)
            }
            if moving:
                yield self._pooled_claim(subject, moving)
            elif not self._families:  # A selection of the cases may have left only one d.
                yield self._claim(subject, self._results)
            elif subject == _OMEGA:
                diagnostic = (
                    "no run leaves its ODE, so there is no error to fit; does the student learn?"
                )
                yield replace(self._claim(subject, self._results), diagnostic=diagnostic)

    def variables(self) -> Iterator[Claim]:
        """Yield claims for each variable that changes: on its exponent where it has one, and
        otherwise on its distance from the ODE itself."""
        for subject in self._variables:
            name = subject.symbol
            with_rate: dict[str, Results] = {}
            without_rate: list[Result] = []
            for label, family in self._families.items():
                if name not in family[0].variables:
                    continue
                if _has_no_rate(family, name):
                    without_rate += family
                else:
                    with_rate[label] = family
            if with_rate:
                yield self._pooled_claim(subject, with_rate)
            if without_rate:
                shares = [
                    bootstrap.mean_error(result, blocks=[name])
                    / (expected_errors.variable_allowance(result, name) or 1)
                    for result in without_rate
                ]
                yield judge(
                    f"follows_ode_{name}",
                    f"The variable {name} has no noise, and stays within a few steps of its ODE.",
                    max(shares, key=lambda share: share[0]),
                    without_rate,
                    expected=1.0,
                    tolerance=0.0,
                    reads=subject.blocks,
                    bound="upper",
                    note="This is its largest error, over that of a few steps and of the solver.",
                )

    def _control(self, name: str, subject: Subject, ode: str) -> Claim | None:
        """Return the claim for a wrong ODE, on the families that can tell it from the right one, or
        None if none can."""

        def can_tell(family: Results) -> bool:
            if ode not in family[0].case.odes:
                return False
            if subject.is_variable:
                has_variable = subject.symbol in family[0].variables
                return has_variable and _gap_is_visible(family, ode, subject)
            if not leaves_its_ode(family) or _gap(finest_pair(family)[-1], ode, subject) == 0:
                return False
            if _gap_is_visible(family, ode, subject):
                return True
            # A smaller gap counts too, if it already makes the distance fall too slowly with d.
            fit = exponents.fit_power(*self._fit_inputs(family, subject, ode))
            return fit.value > _MAX_RIGHT_EXPONENT

        results = [
            result for family in self._families.values() if can_tell(family) for result in family
        ]
        if not results:
            return None
        case = results[0].case  # The wrong ODEs are solved at only one γ_eff.
        statement = (
            f"At γ_eff = {fraction(gamma_eff(case))}, the distance in {subject.symbol} from the "
            f"ODE {fault_of(ode, case.model)} falls as d^(−1/2)."
        )
        claim = self._claim(subject, results, ode)
        return replace(claim, name=name, statement=statement, control=True, parts=())

    def controls(self) -> Iterator[Claim]:
        """Yield a control for each wrong ODE that shows in the overlaps, and for each variable one
        whose ODE shows in it."""
        # A case's first ODE is the right one. Variables first try its last, which holds them fixed.
        odes = dict.fromkeys(ode for result in self._results for ode in result.case.odes[1:])
        yield from filter(None, (self._control(f"control_{ode}", _OMEGA, ode) for ode in odes))
        for subject in self._variables:
            name = f"control_variable_{subject.symbol}"
            candidates = (self._control(name, subject, ode) for ode in reversed(odes))
            if control := next(filter(None, candidates), None):
                yield control
