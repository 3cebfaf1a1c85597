# These rules turn the cache into results. A study's store has one writer. They declare only
# marks, so that Snakemake never deletes the last good results.


rule aggregate:
    input:
        gate=lambda wildcards: RUN.marks.gate(".aggregated", wildcards.study),
        settings="results/{study}/settings.json",
        runs=lambda wildcards: RUN.simulated(wildcards.study),
    output:
        touch("results/{study}/.aggregated"),
    log:
        "logs/{study}/aggregate.log",
    priority: lambda wildcards: RUN.priority(wildcards.study)
    conda:
        "../../envs/environment.yaml"
    resources:
        mem_mb=lambda wildcards: RUN.jobs[wildcards.study].megabytes(2),
        runtime=lambda wildcards: RUN.jobs[wildcards.study].minutes_to_store(),
    params:
        sgdlimit=RUN,
    shell:
        "{params.sgdlimit.python:q} aggregate {input.settings:q} "
        "--site {params.sgdlimit.site:q} 2>&1 | tee -i {log:q}"


rule plot:
    input:
        gate=lambda wildcards: RUN.marks.gate(".plotted", wildcards.study),
        settings="results/{study}/settings.json",
        store="results/{study}/trajectories.zarr",
    output:
        touch("results/{study}/.plotted"),
    log:
        "logs/{study}/plot.log",
    conda:
        "../../envs/environment.yaml"
    resources:
        mem_mb=lambda wildcards: RUN.jobs[wildcards.study].megabytes(2),
        runtime=lambda wildcards: RUN.jobs[wildcards.study].minutes_to_store(),
    params:
        sgdlimit=RUN,
    shell:
        "{params.sgdlimit.python:q} plot {input.settings:q} 2>&1 | tee -i {log:q}"


# Its mark lies in the first study's folder.
rule report:
    input:
        gate=lambda wildcards: RUN.marks.gate(".reported", wildcards.study),
        files=expand("results/{study}/{file}", study=RUN.names, file=STUDY_FILES),
    output:
        touch("results/{study}/.reported"),
    log:
        "logs/{study}/report.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        sgdlimit=RUN,
    shell:
        "{params.sgdlimit.python:q} report {input.files:q} 2>&1 | tee -i {log:q}"
