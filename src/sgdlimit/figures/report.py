"""One page with every study's claims and figures, which needs no other file and no network.

Where a claim's interval lies against what it allows, for a small drawing.
"""

import base64
import csv
import io
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import yaml
from PIL import Image

from sgdlimit.analysis import verdicts
from sgdlimit.analysis.claims import allowed_range, joined_reasons
from sgdlimit.figures import typesetting
from sgdlimit.storage import store
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.manifest import Manifest

_MARGIN = 0.15  # Of the span of all that is drawn, on each side.


class Gauge(NamedTuple):
    """Each is a place from 0 to 100."""

    least: float
    most: float
    expected: float
    low: float
    estimate: float
    high: float


def gauge_positions(record: verdicts.Record) -> Gauge | None:
    keys = "expected", "tolerance", "low", "estimate", "high"
    expected, tolerance, *measured = numbers = verdicts.numbers(record, *keys)
    if not all(map(math.isfinite, numbers)):
        return None
    values = np.array([*allowed_range(expected, tolerance, record["bound"]), expected, *measured])
    finite = values[np.isfinite(values)]
    span = np.ptp(finite) or 1
    shares = 0.5 + (values - (finite.min() + finite.max()) / 2) / (span * (1 + 2 * _MARGIN))
    return Gauge(*(100 * shares.clip(0, 1)).round(2).tolist())


_SHOWN_SIZE = 0.72  # Of the PNG's.


def _panel(image: Image.Image) -> dict[str, Any]:
    file = io.BytesIO()
    image.convert("RGB").save(file, "png")
    return {
        "width": round(image.width * _SHOWN_SIZE),
        "png": base64.b64encode(file.getvalue()).decode(),
    }


def _figure(folder: Path, name: str, caption: str) -> dict[str, Any]:
    """Cut into its panels, which a narrow page sets one above the other."""
    boxes = json.loads((folder / ".panels.json").read_bytes())[name]
    with Image.open(folder / f"{name}.png") as image:
        panels = [_panel(image.crop(box)) for box in boxes]
    return {"name": name, "caption": caption, "panels": panels}


def _config(settings: Mapping[str, Any]) -> str:
    options: dict[str, Any] = {
        "allow_unicode": True,
        "sort_keys": False,
        "default_flow_style": None,
    }
    return str(yaml.safe_dump({"studies": dict(settings)}, **options))


def _study(folder: Path, description: str) -> dict[str, Any]:
    manifest = Manifest.read(folder)
    if not (manifest.verified_part("tables") and manifest.verified_part("figures")):
        raise DamagedError(folder)
    made = json.loads(store.StoredStudy(folder).attrs["provenance"])
    made["study"]["description"] = description  # It may have been edited since.
    captions = json.loads((folder / "figures" / "captions.json").read_text())
    with (folder / "cases.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    runs = sum(int(row["seeds"]) for row in rows)
    diverged = sum(int(row["diverged"]) for row in rows)
    d = [int(row["d"]) for row in rows]
    sizes = f"d from {min(d):,} to {max(d):,}" if min(d) < max(d) else f"d = {d[0]:,}"
    approximation = rows[0].get("approximation")
    caveat = f" They are {approximation}." if approximation else ""
    versions = made["versions"] | {"numerics": made["numerics"]}
    return {
        "name": folder.name,
        "description": description,
        "settings": {key: value for key, value in made["study"].items() if value is not None},
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "size": f"Cases: {len(rows):,}, with {sizes}. Runs: {runs:,}; diverged: {diverged:,}."
        + caveat,
        "outside": joined_reasons(row.get("outside_theorem", "") for row in rows),
        "claims": json.loads((folder / "claims.json").read_text()),
        "models": json.loads((folder / "figures" / ".models.json").read_text()),
        "methods": (folder / "figures" / "methods.txt").read_text("utf-8"),
        "figures": [_figure(folder / "figures", name, text) for name, text in captions.items()],
    }


def _outcome(claims: Iterable[verdicts.Record]) -> str:
    """The worst of theirs."""
    found = set(map(verdicts.outcome, claims))
    return next((outcome for outcome in ("bad", "open", "good") if outcome in found), "none")


def _answer(claims: Iterable[verdicts.Record], rate: verdicts.Record) -> str:
    """The verdict on the rate, which is refuted if it fails in any block or variable."""
    in_d = (claim["verdict"] for claim in claims if claim["name"].startswith("exponent_d"))
    return "refuted" if "refuted" in in_d else str(rate["verdict"])


def render(descriptions: Mapping[Path, str]) -> str:
    """The page for the studies whose descriptions are given by their folders."""
    studies = [_study(folder, description) for folder, description in descriptions.items()]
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
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("sgdlimit"), autoescape=True, trim_blocks=True
    )
    pages.filters |= {
        "typeset": typesetting.html,
        "expectation": verdicts.expectation,
        "measurement": verdicts.measurement,
        "level": verdicts.confidence_level,
        "tally": verdicts.tally,
        "outcome": verdicts.outcome,
        "worst_outcome": _outcome,
        "gauge": gauge_positions,
        "config": _config,
    }
    return pages.get_template("report.html").render(
        studies=studies,
        claims=[claim for study in studies for claim in study["claims"]],
        headline=headline,
        rate=rate,
        answer=rate and _answer(headline["claims"], rate),
        settings={study["name"]: study["settings"] for study in studies},
        made_with=[(", ".join(names), versions) for versions, names in made_with.items()],
    )
