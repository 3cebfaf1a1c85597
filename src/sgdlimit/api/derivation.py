"""`derive`: a model's ODE as equations. SymPy is imported only when it is called."""

from typing import TYPE_CHECKING

from sgdlimit.api.arguments import as_model
from sgdlimit.problem.model import Model

if TYPE_CHECKING:
    from sgdlimit.theory.derivation.ode import DerivedODE


def derive(model: Model) -> "DerivedODE":
    """Derive the ODE that SGD follows as d → ∞, and the measures, as SymPy expressions.

    Parameters
    ----------
    model
        Its state and its measures may have 1,000 entries, and its equations 100,000 terms once they
        are multiplied out. A larger one is refused.

    Returns
    -------
    Mapping
        The rate in alpha of `Q[j, l]` for j ≤ l, of `M[j, r]` and of each entry of a variable, and
        the value of each measure. With a spectrum it has `Q_band[n, j, l]` and `M_band[n, j, r]`
        too. The expressions are in real symbols for the state's entries, `P[r, s]`, `alpha`, the
        parameters and the numeric keys such as `gamma`. The attribute `parameters` has the model's
        own number for each parameter and key, and `is_closed` is true if no unevaluated mean is
        left. `latex()` returns the whole system with sums over units, which a notebook typesets.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> ode = sl.derive(sl.Model(p=1, k=1, gamma=0.5, activation="linear"))
    >>> ode["M[0, 0]"], ode.is_closed
    (gamma*(-M[0, 0] + P[0, 0]), True)
    """
    from sgdlimit.theory.derivation.ode import DerivedODE

    return DerivedODE(as_model(model))
