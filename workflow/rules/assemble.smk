# These rules turn the cache into results. A study's store has one writer. They declare only
# marks, so that Snakemake never deletes the last good results.


rule aggregate:
    input:
        gate=lambda wildcards: PLAN.gate(".aggregated", wildcards.study),
        settings="results/{study}/settings.json",
        runs=lambda wildcards: PLAN.simulated(wildcards.study),
    output:
        touch("results/{study}/.aggregated"),
    log:
        "logs/{study}/aggregate.log",
    conda:
        "../../envs/environment.yaml"
    resources:
        mem_mb=lambda wildcards: PLAN.megabytes(wildcards.study, 2),
        runtime=lambda wildcards: PLAN.storing_minutes(wildcards.study),
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} aggregate {input.settings:q} "
        "--site {params.plan.site:q} 2>&1 | tee -i {log:q}"


rule plot:
    input:
        gate=lambda wildcards: PLAN.gate(".plotted", wildcards.study),
        settings="results/{study}/settings.json",
        store="results/{study}/trajectories.zarr",
    output:
        touch("results/{study}/.plotted"),
    log:
        "logs/{study}/plot.log",
    conda:
        "../../envs/environment.yaml"
    resources:
        mem_mb=lambda wildcards: PLAN.megabytes(wildcards.study, 2),
        runtime=lambda wildcards: PLAN.storing_minutes(wildcards.study),
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} plot {input.settings:q} 2>&1 | tee -i {log:q}"


# Its mark lies in the first study's folder.
rule report:
    input:
        gate=lambda wildcards: PLAN.gate(".reported", wildcards.study),
        files=expand("results/{study}/{file}", study=PLAN.names, file=STUDY_FILES),
    output:
        touch("results/{study}/.reported"),
    log:
        "logs/{study}/report.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} report {input.files:q} 2>&1 | tee -i {log:q}"
