"""The engine `diffusion`: an approximation of SGD, at a cost that does not depend on d."""

from sgdlimit.engines.protocol import USUAL_DIFFUSION_STEP, BatchLimits, Engine, Runs, Setup
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.theory.means import recognition
from sgdlimit.theory.timing import drift_seconds

_DRIFTS_A_STEP = 6.5
_MOST_ENTRIES = 10_000


def _entries(model: Model) -> int:
    return len(bands(model).shares) * model.p * (model.p + model.k)


class Diffusion(Engine):
    name = "diffusion"
    device = "cpu"
    group = 1
    batch_limits = BatchLimits(seconds=20, seeds=2048)
    is_exact = False

    def suits(self, model: Model, d: int) -> bool:
        return False

    def refusal(self, model: Model, d: int) -> str | None:
        if _entries(model) > _MOST_ENTRIES:
            return (
                f"engine 'diffusion' takes up to {_MOST_ENTRIES:,} entries of Q and M in all bands"
            )
        return None

    def start(self, setup: Setup) -> Runs:
        from sgdlimit.engines.diffusion.runs import DiffusionRuns

        return DiffusionRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return seeds

    def step_seconds(self, model: Model, d: int) -> float:
        """The cost of covering the time that one of SGD's steps takes."""
        n = model.p + model.k
        has_only_overlaps = model.spectrum is None and not graph_of(model).changes
        if recognition.has_factored_erf_step(model) and has_only_overlaps:
            drift = 4e-7 + 1e-9 * (model.p * n) ** 2
        else:
            drift = drift_seconds(model, model.p, "full")
        return _DRIFTS_A_STEP * drift * model.dt(d) / USUAL_DIFFUSION_STEP

    def record_seconds(self, model: Model, d: int) -> float:
        return 2e-8 * _entries(model)

    def state_bytes(self, model: Model, d: int) -> int:
        return 8 * 16 * _entries(model)
