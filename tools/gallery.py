"""Writes docs/gallery.md from the shipped configs.

python tools/gallery.py [RESULTS ...]

Each figure that is found in these folders of results is copied into docs/figures.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from PIL import Image

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/gallery.md"


class Entry(NamedTuple):
    title: str
    figure: str  # A study's name, and that of one of its figures.
    words: str


# By the study's name in config.yaml.
DEFAULT = {
    "rate": Entry(
        "The rate",
        "rate/error_vs_d",
        "SGD's error falls as 1/√d at every learning rate. The dotted lines have that slope.",
    ),
    "width": Entry(
        "Width",
        "width/growth",
        "The error grows with the student's width p, but more slowly than the theorem's ln p.",
    ),
    "regimes": Entry(
        "Three regimes",
        "regimes/risk",
        "A small learning rate gives the gradient flow, a middling one a floor, and a large one "
        "only noise. SGD follows the full ODE in all three.",
    ),
    "plateau": Entry(
        "The floor",
        "plateau/floor",
        "The risk at which learning ends is proportional to the learning rate times the noise.",
    ),
    "phase_diagram": Entry(
        "The phase diagram",
        "phase_diagram/plane",
        "Let the learning rate and the width be powers of d. Each marker is what the runs then do, "
        "and the shading is what the theory predicts.",
    ),
    "sample_complexity": Entry(
        "The samples to learn",
        "sample_complexity/samples",
        "A smaller learning rate reaches a lower risk and needs more samples, so each target has a "
        "best one.",
    ),
    "fluctuations": Entry(
        "Fluctuations",
        "fluctuations/prediction",
        "The size of SGD's deviations from the ODE is predicted with no free parameter.",
    ),
    "escape": Entry(
        "The escape",
        "escape/escape",
        "From a random start, learning pauses on a plateau for a time that grows as ln d.",
    ),
}
# By the file's name in examples/.
EXAMPLES = {
    "precise": Entry(
        "The exponent to three decimals",
        "precise/controls",
        "Many short runs measure the exponent of d closely. Against a wrong ODE, the distance "
        "stops falling.",
    ),
    "recording": Entry(
        "Recording every step",
        "every_step/collapse",
        "The error is over every step, as the theorem takes it, so two records give what "
        "thousands do.",
    ),
    "wide": Entry("Thousands of units", "wide/growth", "The error's growth, up to p = 4096."),
    "mean_field": Entry(
        "The mean field",
        "mean_field/mean_field",
        "For very wide students, the gradient flow nears a far smaller set of equations.",
    ),
    "escape": Entry(
        "The escape at more sizes",
        "escape_long/escape",
        "SGD and the diffusion agree where both can run, and the diffusion goes on to d = 10¹⁵.",
    ),
    "paper": Entry(
        "The experiments of Veiga et al.",
        "paper_noise/risk",
        "The paper's own setting, with eight students and four teachers. Each level of noise has "
        "its own floor.",
    ),
    "variants": Entry(
        "Other activations",
        "relu/controls",
        "The rate for other activations, inputs and layers. This figure is for relu.",
    ),
    "options": Entry(
        "Other algorithms",
        "momentum/constant",
        "The rate for each option of the step. With momentum, as here, C(t) is still predicted.",
    ),
    "batch": Entry(
        "Batches",
        "batch/batch",
        "A larger batch brings SGD nearer to the ODE, until the length of a step is what is left.",
    ),
    "annealing": Entry(
        "Annealing",
        "annealing/annealing",
        "With a learning rate that falls as c/α there is no floor, and c = 1 is best.",
    ),
    "graded": Entry(
        "Saad and Solla's graded teacher",
        "graded/graded",
        "Three students wait on a plateau, and then each takes one teacher.",
    ),
    "tasks": Entry(
        "Other tasks",
        "two_bands/constant",
        "The rate for other inputs, targets and losses. Here the inputs have two variances.",
    ),
    "scaling_law": Entry(
        "A scaling law",
        "scaling_law/scaling_law",
        "A power law in the variances of 10⁹ inputs gives a power law in the risk.",
    ),
    "information_exponent": Entry(
        "The information exponent",
        "information_exponent/information_exponent",
        "The samples that it takes to find a teacher grow as d, d ln d or d², by the degree of σ.",
    ),
    "phase_retrieval": Entry(
        "Phase retrieval",
        "phase_retrieval/phase_retrieval",
        "With σ = x², the time to find the teacher grows as ln d, with a known slope.",
    ),
    "passage": Entry(
        "The time to learn",
        "passage/passage",
        "The samples that logistic regression needs to get its error rate down to 10%.",
    ),
    "biases": Entry(
        "Trained biases",
        "biases/risk",
        "This and the next six are [equations of one's own](equations.md), each with a confirmed "
        "rate and refuted controls. Students whose biases stay as they start cannot match their "
        "teachers. The file `biases.txt` has the lines.",
    ),
    "adagrad": Entry(
        "AdaGrad-Norm",
        "adagrad/risk",
        "It recovers from a learning rate that is far too large. At the largest, the first steps "
        "are too long for the ODE to follow closely.",
    ),
    "twice": Entry(
        "Each sample twice",
        "twice/observables",
        "From no overlap with a cubic teacher, plain SGD stays where it is. A second use of each "
        "sample finds the teacher.",
    ),
    "dropout": Entry(
        "Dropout", "dropout/risk", "With very noisy labels, keeping fewer units lowers the floor."
    ),
    "xor": Entry(
        "The XOR mixture",
        "xor/measures",
        "A linear network stays at chance, while four relu units learn to tell the clusters apart.",
    ),
    "two_tasks": Entry(
        "Two tasks in turn",
        "two_tasks/measures",
        "Once the second task begins, the risk on the first rises again. That is forgetting.",
    ),
    "oja": Entry(
        "Oja's rule",
        "oja/observables",
        "The student keeps a part of the spike's direction only above a threshold, which is 0.25 "
        "here.",
    ),
    "large": Entry(
        "A study for a cluster",
        "",
        "The rate at the paper's widths. It has the figures of [the rate](#the-rate), and needs "
        "about an hour on 64 cores.",
    ),
}
# Figures that only docs/results.md shows, by their files.
OTHERS = {"figures/collapse.png": "rate/collapse"}
_OPENING = """# Gallery

Each study here has one of its figures, and its config. [Results](results.md),
[variants](variants.md) and [tasks](tasks.md) have their numbers. This page is written by
`tools/gallery.py`.

## The default studies

`make run` runs these. With an installed copy, start from `sgdlimit init mine --example default`.
"""


def _image(entry: Entry) -> str:
    return f"figures/{entry.figure.partition('/')[0]}.png"


def _section(entry: Entry, config: str, command: str = "") -> str:
    parts = [f"### {entry.title}", f"{entry.words} {command}".strip()]
    if entry.figure:
        parts.append(f"![{entry.title}]({_image(entry)})")
    return "\n\n".join([*parts, f"```yaml\n{config.strip()}\n```\n"])


def markdown() -> str:
    _, studies = (ROOT / "config.yaml").read_text(encoding="utf-8").split("studies:\n")
    blocks = {block.split(":")[0].strip(): block for block in studies.split("\n\n")}
    parts = [_OPENING]
    parts += [_section(DEFAULT[name], f"studies:\n{block}") for name, block in blocks.items()]
    parts.append("## The examples\n\nThese are the files in `examples/`.\n")
    for name, entry in EXAMPLES.items():
        config = (ROOT / f"examples/{name}.yaml").read_text(encoding="utf-8")
        parts.append(_section(entry, config, f"Start from `sgdlimit init mine --example {name}`."))
        if (file := ROOT / f"examples/{name}.txt").exists():
            parts.append(f"```text\n{file.read_text(encoding='utf-8')}```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(markdown(), encoding="utf-8")
    entries = *DEFAULT.values(), *EXAMPLES.values()
    figures = {_image(entry): entry.figure for entry in entries if entry.figure} | OTHERS
    for results in map(Path, sys.argv[1:]):
        for copy, figure in figures.items():
            study, name = figure.split("/")
            if (file := results / study / "figures" / f"{name}.png").exists():
                image = Image.open(file).convert("RGB").quantize(128)
                image.save(PAGE.parent / copy, optimize=True)
