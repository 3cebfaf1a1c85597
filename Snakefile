# Simulate SGD, integrate its ODE, and judge the claims of the theory. See docs/workflow.md.

import re
import sys

# Snakemake has put this folder first, where a user's random.py would take the place of Python's.
sys.path.sort(key=lambda folder: folder == str(workflow.basedir))

from sgdlimit.snakefile import STUDY_FILES, Run

RUN = Run(workflow, config)


# A study's version is a hash of all that its numbers depend on. Jobs write in a folder of that
# name, so an edit asks for new files, and a job that fails loses none of the old results.
wildcard_constraints:
    study="|".join(map(re.escape, RUN.names)),
    version=r"[0-9a-f]+",
    part=r"\d+of\d+",


rule all:
    default_target: True
    input:
        "results/report.html",
        expand(STUDY_FILES, study=RUN.names),


include: "workflow/rules/compute.smk"
include: "workflow/rules/assemble.smk"
include: "workflow/rules/publish.smk"


for study_name in RUN.names:

    rule:
        name:
            study_name
        input:
            expand(STUDY_FILES, study=study_name),


onstart:
    RUN.start()


onsuccess:
    RUN.finish()
