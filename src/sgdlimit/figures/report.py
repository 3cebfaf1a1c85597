"""The report: one HTML page with every study's claims and figures, which needs no other file and no
network.

`render` reads each study's finished folder, and fills in `templates/report.html`. The page opens
with the first claim on the theorem's rate, `exponent_d`, if a study has one. A *claim* compares a
measured interval with the range that the theory allows, and a small *gauge* draws the two.
"""

import base64
import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jinja2
import numpy as np
import yaml
from PIL import Image

from sgdlimit.analysis import verdicts
from sgdlimit.analysis.claims import allowed_range, joined_reasons
from sgdlimit.figures import typesetting
from sgdlimit.figures.equations import Typesetter
from sgdlimit.problem.model import changed_options
from sgdlimit.runs.case import Case
from sgdlimit.storage import store
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.manifest import Manifest

_GAUGE_MARGIN = 0.15  # The space on each side of a gauge, as a share of the span that it shows.
_IMAGE_SCALE = 0.72  # A figure's width on the page, over its PNG's width in pixels.


class ReportedStudy(Protocol):
    """What the page needs of a study, beside its folder of results."""

    @property
    def description(self) -> str: ...
    @property
    def cases(self) -> Sequence[Case]: ...


class Gauge(NamedTuple):
    """Positions along a gauge, in percent of its width. A claim allows `least` to `most`, and its
    interval is from `low` to `high`."""

    least: float
    most: float
    expected: float
    low: float
    estimate: float
    high: float


def gauge_positions(record: verdicts.Record) -> Gauge | None:
    """Return the gauge of a claim, or None if any of its numbers is not finite. The open side of a
    bound reaches the gauge's end."""
    keys = "expected", "tolerance", "low", "estimate", "high"
    numbers = verdicts.numbers(record, *keys)
    if not all(map(math.isfinite, numbers)):
        return None
    expected, tolerance, *measured = numbers
    values = np.array([*allowed_range(expected, tolerance, record["bound"]), expected, *measured])
    finite = values[np.isfinite(values)]
    span = np.ptp(finite) or 1
    shares = 0.5 + (values - (finite.min() + finite.max()) / 2) / (span * (1 + 2 * _GAUGE_MARGIN))
    return Gauge(*(100 * shares.clip(0, 1)).round(2).tolist())


def _embedded_image(image: Image.Image) -> dict[str, Any]:
    """Return an image's width on the page, and its PNG in base 64."""
    file = io.BytesIO()
    image.convert("RGB").save(file, "png")
    return {
        "width": round(image.width * _IMAGE_SCALE),
        "png": base64.b64encode(file.getvalue()).decode(),
    }


def _read_figure(folder: Path, name: str, caption: str) -> dict[str, Any]:
    """Return a figure cut into its panels, which a narrow page sets one above the other."""
    boxes = json.loads((folder / ".panels.json").read_bytes())[name]
    with Image.open(folder / f"{name}.png") as image:
        panels = [_embedded_image(image.crop(box)) for box in boxes]
    return {"name": name, "caption": caption, "panels": panels}


def _config_text(settings: Mapping[str, Any]) -> str:
    """Return the YAML of a config with these studies, which are given by their names."""
    config = {"studies": dict(settings)}
    return str(yaml.safe_dump(config, allow_unicode=True, sort_keys=False, default_flow_style=None))


def describe_size(rows: Sequence[Mapping[str, str]]) -> str:
    """Return text that counts a study's cases and runs, from the rows of its cases.csv, and says if
    any are approximate."""
    runs = sum(int(row["seeds"]) for row in rows)
    diverged = sum(int(row["diverged"]) for row in rows)
    d = [int(row["d"]) for row in rows]
    sizes = f"d from {min(d):,} to {max(d):,}" if min(d) < max(d) else f"d = {d[0]:,}"
    text = f"Cases: {len(rows):,}, with {sizes}. Runs: {runs:,}; diverged: {diverged:,}."
    if caveats := [row["approximation"] for row in rows if row.get("approximation")]:
        text += f" {'They' if len(caveats) == len(rows) else 'Some'} are {caveats[0]}."
    return text


def _is_standard(case: Case) -> bool:
    """Return whether the case has the model of the theorem, which the page can give in one line."""
    return not changed_options(case.model) and not case.start.variables


def _read_study(folder: Path, study: ReportedStudy, typesetter: Typesetter) -> dict[str, Any]:
    """Return all that the page shows of one study, or refuse damaged tables or figures."""
    manifest = Manifest.read(folder)
    if not (manifest.verified_part("tables") and manifest.verified_part("figures")):
        raise DamagedError(folder)
    provenance = json.loads(store.StoredStudy(folder).attrs["provenance"])
    provenance["study"]["description"] = study.description  # It may have been edited since.
    captions = json.loads((folder / "figures" / "captions.json").read_text())
    with (folder / "cases.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    versions = provenance["versions"] | {"numerics": provenance["numerics"]}
    return {
        "name": folder.name,
        "description": study.description,
        "settings": {key: value for key, value in provenance["study"].items() if value is not None},
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "size": describe_size(rows),
        "outside": joined_reasons(row.get("outside_theorem", "") for row in rows),
        "claims": json.loads((folder / "claims.json").read_text()),
        "models": typesetter.models(study.cases),
        "is_standard": all(map(_is_standard, study.cases)),
        "methods": (folder / "figures" / "methods.txt").read_text("utf-8"),
        "figures": [
            _read_figure(folder / "figures", name, text) for name, text in captions.items()
        ],
    }


def _worst_outcome(claims: Iterable[verdicts.Record]) -> str:
    """Return the worst of the claims' outcomes, of which "bad" contradicts the theory."""
    outcomes = set(map(verdicts.outcome, claims))
    return next((outcome for outcome in ("bad", "open", "good") if outcome in outcomes), "none")


def _rate_verdict(claims: Iterable[verdicts.Record], rate: verdicts.Record) -> str:
    """Return the verdict on the rate, which is refuted if it fails in Q, M or any variable."""
    verdicts_in_d = (claim["verdict"] for claim in claims if claim["name"].startswith("exponent_d"))
    return "refuted" if "refuted" in verdicts_in_d else str(rate["verdict"])


def render(by_folder: Mapping[Path, ReportedStudy]) -> str:
    """Return the page's HTML, from the studies whose current results are in these folders."""
    typesetter = Typesetter()
    studies = [_read_study(folder, study, typesetter) for folder, study in by_folder.items()]
    rates = [
        (study, claim)
        for study in studies
        for claim in study["claims"]
        if claim["name"] == "exponent_d"
    ]
    headline, rate = rates[0] if rates else (studies[0], None)
    made_with: dict[str, list[str]] = {}
    for study in studies:
        made_with.setdefault(study["versions"], []).append(study["name"])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sgdlimit"), autoescape=True, trim_blocks=True
    )
    environment.filters |= {
        "typeset": typesetting.html,
        "expectation": verdicts.expectation,
        "measurement": verdicts.measurement,
        "level": verdicts.confidence_level,
        "tally": verdicts.tally,
        "outcome": verdicts.outcome,
        "worst_outcome": _worst_outcome,
        "gauge": gauge_positions,
        "config": _config_text,
    }
    return environment.get_template("report.html").render(
        studies=studies,
        claims=[claim for study in studies for claim in study["claims"]],
        headline=headline,
        rate=rate,
        answer=rate and _rate_verdict(headline["claims"], rate),
        settings={study["name"]: study["settings"] for study in studies},
        made_with=[(", ".join(names), versions) for versions, names in made_with.items()],
    )
