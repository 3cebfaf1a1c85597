# Simulate SGD, integrate its ODE, and judge the claims of the theory. See docs/workflow.md.

import sys

# Snakemake has put this folder first, where a user's random.py would take the place of Python's.
sys.path.sort(key=lambda folder: folder == str(workflow.basedir))

from sgdlimit.snakefile import Run

RUN = Run(workflow, config)
STUDY_FILES = ["trajectories.zarr", "cases.csv", "claims.json", "figures"]


rule all:
    default_target: True
    input:
        "results/report.html",
        expand("results/{study}/{file}", study=RUN.names, file=STUDY_FILES),


include: "workflow/rules/compute.smk"
include: "workflow/rules/assemble.smk"
include: "workflow/rules/results.smk"


for study_name in RUN.names:

    rule:
        name:
            study_name
        input:
            expand("results/{study}/{file}", study=study_name, file=STUDY_FILES),


onstart:
    RUN.start()


onsuccess:
    RUN.finish()
