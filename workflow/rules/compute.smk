# These rules fill the cache. It is not a declared output, because Snakemake deletes those after
# a failure and before a rerun; what they declare are marks that the cache is ready.

import re


wildcard_constraints:
    study="|".join(map(re.escape, PLAN.names)),
    part=r"\d+of\d+",


# Snakemake scales this down to --cores. With another cluster, a job only waits for its workers.
THREADS = 4096 if PLAN.local else 1


rule settings:
    output:
        "results/{study}/settings.json",
    log:
        "logs/{study}/settings.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        text=lambda wildcards: PLAN.settings(wildcards.study),
    shell:
        "printf '%s\\n' {params.text:q} >{output:q} 2>{log:q}"


rule integrate:
    input:
        settings=rules.settings.output[0],
    output:
        temp(touch("results/{study}/.integrated")),
    log:
        "logs/{study}/integrate.log",
    conda:
        "../../envs/environment.yaml"
    threads: THREADS
    resources:
        mem_mb=lambda wildcards, threads: PLAN.megabytes(wildcards.study, threads),
        runtime=lambda wildcards, threads: PLAN.ode_minutes(wildcards.study, threads),
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} integrate {input.settings:q} "
        "--site {params.plan.site:q} --threads {threads} 2>&1 | tee -i {log:q}"


rule simulate:
    input:
        settings=rules.settings.output[0],
        odes=rules.integrate.output,
    output:
        temp(touch("results/{study}/.simulated-{part}")),
    log:
        "logs/{study}/simulate-{part}.log",
    conda:
        "../../envs/environment.yaml"
    threads: THREADS
    resources:
        mem_mb=lambda wildcards, threads: PLAN.megabytes(wildcards.study, threads),
        runtime=lambda wildcards, threads: PLAN.minutes(
            wildcards.study, wildcards.part, threads
        ),
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} simulate {input.settings:q} "
        "--site {params.plan.site:q} --threads {threads} --part {wildcards.part} "
        "2>&1 | tee -i {log:q}"
