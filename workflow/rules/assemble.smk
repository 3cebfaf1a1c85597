# These rules turn a study's cached runs into new results, which publish.smk then puts in place.
# `RUN` is the `sgdlimit.snakefile.Run` that the Snakefile made. The jobs start no workers, and
# `megabytes(2)`, the memory of a job with two of them, is only a rough allowance.


rule aggregate:
    input:
        unpack(
            RUN.inputs(
                "tables", runs="results/{study}/.work/{version}/runs-{part}.json"
            )
        ),
    output:
        temp(directory("results/{study}/.work/{version}/tables")),
    log:
        text="logs/{study}/{version}/aggregate.log",
        events="logs/{study}/{version}/aggregate.jsonl",
    priority: RUN.priority
    conda:
        RUN.environment
    resources:
        mem_mb=lambda wildcards: RUN.jobs[wildcards.study].megabytes(2),
        runtime=lambda wildcards: RUN.jobs[wildcards.study].minutes_to_store(),
    params:
        job=RUN.command,
    shell:
        "{params.job:q} aggregate {input.request:q} {input.runs:q} --output {output:q} "
        "--events {log.events:q} 2>&1 | tee -i {log.text:q}"


rule plot:
    input:
        unpack(RUN.inputs("figures", store="results/{study}/trajectories.zarr")),
    output:
        temp(directory("results/{study}/.work/{version}/figures")),
    log:
        text="logs/{study}/{version}/plot.log",
        events="logs/{study}/{version}/plot.jsonl",
    conda:
        RUN.environment
    resources:
        mem_mb=lambda wildcards: RUN.jobs[wildcards.study].megabytes(2),
        runtime=lambda wildcards: RUN.jobs[wildcards.study].minutes_to_store(),
    params:
        job=RUN.command,
    shell:
        "{params.job:q} plot {input.request:q} {input.store:q} --output {output:q} "
        "--events {log.events:q} 2>&1 | tee -i {log.text:q}"
