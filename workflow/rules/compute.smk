# These rules fill the cache. It is not a declared output, because Snakemake deletes those after
# a failure and before a rerun; what they declare are marks that the cache is ready.

import re


wildcard_constraints:
    study="|".join(map(re.escape, PLAN.names)),
    part=r"\d+of\d+",


rule settings:
    input:
        gate=lambda wildcards: PLAN.gate(".requested", wildcards.study),
    output:
        touch("results/{study}/.requested"),
    log:
        "logs/{study}/settings.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        plan=PLAN,
        settings=lambda wildcards: PLAN.settings(wildcards.study),
        origin=lambda wildcards: PLAN.origin(wildcards.study),
    shell:
        "printf '%s\\n' {params.settings:q} {params.origin:q} "
        "| {params.plan.python:q} settings {output:q} 2>&1 | tee -i {log:q}"


rule integrate:
    input:
        settings="results/{study}/settings.json",
    output:
        temp(touch("results/{study}/.integrated")),
    log:
        "logs/{study}/integrate.log",
    conda:
        "../../envs/environment.yaml"
    threads: lambda wildcards: PLAN.threads()
    resources:
        nodes=1,
        mem_mb=lambda wildcards, threads: PLAN.megabytes(wildcards.study, threads),
        runtime=lambda wildcards, threads: PLAN.ode_minutes(wildcards.study, threads),
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} integrate {input.settings:q} "
        "--site {params.plan.site:q} --threads {threads} 2>&1 | tee -i {log:q}"


rule simulate:
    input:
        settings="results/{study}/settings.json",
        odes=rules.integrate.output,
    output:
        temp(touch("results/{study}/.simulated-{part}")),
    log:
        "logs/{study}/simulate-{part}.log",
    conda:
        "../../envs/environment.yaml"
    threads: lambda wildcards: PLAN.threads()
    resources:
        nodes=1,
        mem_mb=lambda wildcards, threads: PLAN.megabytes(wildcards.study, threads),
        runtime=lambda wildcards, threads: PLAN.minutes(wildcards.study, threads),
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} simulate {input.settings:q} "
        "--site {params.plan.site:q} --threads {threads} --part {wildcards.part} "
        "2>&1 | tee -i {log:q}"
