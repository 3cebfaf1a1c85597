"""The engine `diffusion`: an approximation of SGD, at a cost that does not depend on d.

It draws paths of SGD's diffusion limit, which is the ODE of the overlaps plus a noise that shrinks
as the dimension d grows. One of its time steps covers many steps of SGD. This file says what the
engine can run and what that costs, `clock.py` chooses the time steps, and `runs.py` takes them.
"""

from sgdlimit.engines.protocol import USUAL_DIFFUSION_STEP, BatchLimits, Engine, Runs, Setup
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.theory.means import recognition
from sgdlimit.theory.timing import drift_seconds

_DRIFTS_PER_STEP = 6.5  # One time step costs about as much as so many values of the ODE's drift.
_MAX_ENTRIES = 10_000


def _entry_count(model: Model) -> int:
    """Return the number of entries of the overlaps Q and M, in all bands of the spectrum."""
    return len(bands(model).shares) * model.p * (model.p + model.k)


class Diffusion(Engine):
    name = "diffusion"
    batch_limits = BatchLimits(seconds=20, seeds=2048)
    is_exact = False

    def suits(self, model: Model, d: int) -> bool:
        """Return False, since the engine "auto" never takes an approximation."""
        return False

    def refusal(self, model: Model, d: int) -> str | None:
        if _entry_count(model) > _MAX_ENTRIES:
            return (
                f"engine 'diffusion' takes up to {_MAX_ENTRIES:,} entries of Q and M in all bands"
            )
        return None

    def start(self, setup: Setup) -> Runs:
        from sgdlimit.engines.diffusion.runs import DiffusionRuns  # It imports SciPy.

        return DiffusionRuns(setup)

    def step_seconds(self, model: Model, d: int) -> float:
        """Return the cost of covering the time that one of SGD's steps takes."""
        has_only_overlaps = model.spectrum is None and not graph_of(model).changes
        if recognition.has_factored_erf_step(model) and has_only_overlaps:
            # Many runs then share the vector instructions of the closed forms.
            one_drift = 4e-7 + 1e-9 * (model.p * (model.p + model.k)) ** 2
        else:
            one_drift = drift_seconds(model, model.p, "full")
        return _DRIFTS_PER_STEP * one_drift * model.dt(d) / USUAL_DIFFUSION_STEP

    def record_seconds(self, model: Model, d: int) -> float:
        return 2e-8 * _entry_count(model)

    def state_bytes(self, model: Model, d: int) -> int:
        return 8 * 16 * _entry_count(model)
