# These rules fill the cache. It is not a declared output, because Snakemake deletes those after
# a failure and before a rerun; what they declare are marks that the cache is ready.

import re


wildcard_constraints:
    study="|".join(map(re.escape, RUN.names)),
    part=r"\d+of\d+",


rule settings:
    input:
        gate=lambda wildcards: RUN.marks.gate(".requested", wildcards.study),
    output:
        touch("results/{study}/.requested"),
    log:
        "logs/{study}/settings.log",
    priority: RUN.priority_of_instant_jobs
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        sgdlimit=RUN,
        settings=lambda wildcards: RUN.marks.settings(wildcards.study),
        origin=lambda wildcards: RUN.marks.origin(wildcards.study),
    shell:
        "printf '%s\\n' {params.settings:q} {params.origin:q} "
        "| {params.sgdlimit.python:q} settings {output:q} 2>&1 | tee -i {log:q}"


rule integrate:
    input:
        settings="results/{study}/settings.json",
    output:
        temp(touch("results/{study}/.integrated")),
    log:
        "logs/{study}/integrate.log",
    priority: lambda wildcards: RUN.priority(wildcards.study)
    conda:
        "../../envs/environment.yaml"
    threads: lambda wildcards: RUN.threads()
    resources:
        nodes=1,
        mem_mb=lambda wildcards, threads: RUN.jobs[wildcards.study].megabytes(threads),
        runtime=lambda wildcards, threads: RUN.jobs[
            wildcards.study
        ].minutes_to_integrate(threads),
    params:
        sgdlimit=RUN,
    shell:
        "{params.sgdlimit.python:q} integrate {input.settings:q} "
        "--site {params.sgdlimit.site:q} --threads {threads} 2>&1 | tee -i {log:q}"


rule simulate:
    input:
        settings="results/{study}/settings.json",
        odes=rules.integrate.output,
    output:
        temp(touch("results/{study}/.simulated-{part}")),
    log:
        "logs/{study}/simulate-{part}.log",
    priority: lambda wildcards: RUN.priority(wildcards.study)
    conda:
        "../../envs/environment.yaml"
    threads: lambda wildcards: RUN.threads()
    resources:
        nodes=1,
        mem_mb=lambda wildcards, threads: RUN.jobs[wildcards.study].megabytes(threads),
        runtime=lambda wildcards, threads: RUN.jobs[
            wildcards.study
        ].minutes_to_simulate(threads),
    params:
        sgdlimit=RUN,
    shell:
        "{params.sgdlimit.python:q} simulate {input.settings:q} "
        "--site {params.sgdlimit.site:q} --threads {threads} --part {wildcards.part} "
        "2>&1 | tee -i {log:q}"
