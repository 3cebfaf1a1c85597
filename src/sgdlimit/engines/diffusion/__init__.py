"""The engine `diffusion`: an approximation of SGD, at a cost that does not depend on d.

It draws paths of SGD's diffusion limit, which is the ODE of the overlaps plus a noise that shrinks
as the dimension d grows. One of its time steps covers many steps of SGD. This file says what the
engine can run and what that costs, `clock.py` chooses the time steps, and `runs.py` takes them.
"""

from sgdlimit.engines.protocol import USUAL_DIFFUSION_STEP, BatchLimits, Engine, Runs, Setup
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.theory import sizes
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.step_means import whole_closed_step
from sgdlimit.theory.timing import drift_seconds

# The costs in this file are rough, and only serve to plan the work.
_DRIFTS_PER_STEP = 6.5  # One time step costs about as much as so many values of the ODE's drift.
_RECORD_SECONDS_PER_ENTRY = 2e-8
_STATES_PER_RUN = 16  # A run holds about so many: its path, its shadow, and a pair of steps.
_MAX_ENTRIES = 10_000  # The engine keeps every entry of the overlaps, whatever their symmetry.


def _entry_count(model: Model) -> int:
    """Return the number of entries of the overlaps Q and M, for p students and k teachers.
    Each band of the inputs' spectrum has its own. Those of matrix variables count too."""
    mirrored = len(bands(model).shares) * model.p * (model.p - 1) // 2  # Above Q's diagonal.
    return sizes.entry_count(model) + mirrored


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
                f"engine 'diffusion' takes up to {_MAX_ENTRIES:,} entries of Q and M in all bands, "
                "with those of any matrix variables"
            )
        return None

    def start(self, setup: Setup) -> Runs:
        from sgdlimit.engines.diffusion.runs import DiffusionRuns  # It imports SciPy.

        return DiffusionRuns(setup)

    def step_seconds(self, model: Model, d: int) -> float:
        """Return the cost of covering the time that one of SGD's steps takes."""
        graph = graph_of(model)
        trains_variables = bool(graph.step.changes)  # Such as a second layer.
        has_only_overlaps = model.spectrum is None and not trains_variables
        if recognition.has_factored_erf_step(model) and has_only_overlaps:
            # The drift is then a closed form, and many runs share its vector instructions. It takes
            # a fixed time in seconds, and some more for each pair of entries.
            one_drift = 4e-7 + 1e-9 * _entry_count(model) ** 2
        elif closed := whole_closed_step(graph, has_variance=True):
            one_drift = 1e-6 + 7e-10 * closed.operations  # Many runs share one call here too.
        else:
            one_drift = drift_seconds(model, model.p, "full")
        return _DRIFTS_PER_STEP * one_drift * model.dt(d) / USUAL_DIFFUSION_STEP

    def record_seconds(self, model: Model, d: int) -> float:
        return _RECORD_SECONDS_PER_ENTRY * _entry_count(model)

    def state_bytes(self, model: Model, d: int) -> int:
        return 8 * _STATES_PER_RUN * _entry_count(model)  # A number takes 8 bytes.
