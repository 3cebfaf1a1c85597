# These rules put a study's solved ODEs and runs of SGD in the cache, and each writes a list of what
# it has there. The cache is not an output itself, since Snakemake deletes outputs after a failure
# and before a rerun. `RUN` is the `sgdlimit.snakefile.Run` that the Snakefile made, and a `part`
# such as 2of3 is one job's share of the runs. With `tee -i`, a job's log outlasts a Ctrl-C.


rule integrate:
    input:
        unpack(RUN.inputs("store")),
    output:
        temp("results/{study}/.work/{version}/odes.json"),
    log:
        text="logs/{study}/{version}/integrate.log",
        events="logs/{study}/{version}/integrate.jsonl",
    priority: RUN.priority
    conda:
        RUN.environment
    threads: lambda wildcards: RUN.threads(RUN.jobs[wildcards.study].cores_to_integrate())
    resources:
        nodes=1,
        mem_mb=lambda wildcards, threads: RUN.jobs[wildcards.study].megabytes(threads),
        runtime=lambda wildcards, threads: RUN.jobs[
            wildcards.study
        ].minutes_to_integrate(threads),
    params:
        job=RUN.command,
    shell:
        "{params.job:q} integrate {input.request:q} --output {output:q} "
        "--events {log.events:q} 2>&1 | tee -i {log.text:q}"


rule simulate:
    input:
        unpack(RUN.inputs("store")),
        odes="results/{study}/.work/{version}/odes.json",
    output:
        "results/{study}/.work/{version}/runs-{part}.json",
    log:
        text="logs/{study}/{version}/simulate-{part}.log",
        events="logs/{study}/{version}/simulate-{part}.jsonl",
    priority: RUN.priority
    conda:
        RUN.environment
    threads: RUN.threads_to_simulate
    resources:
        nodes=1,
        gpu=RUN.gpus_to_request,
        mem_mb=lambda wildcards, threads: RUN.jobs[wildcards.study].megabytes(threads),
        runtime=RUN.minutes_to_simulate,
    params:
        job=RUN.command,
    shell:
        "{params.job:q} simulate {input.request:q} --part {wildcards.part} --output {output:q} "
        "--events {log.events:q} 2>&1 | tee -i {log.text:q}"
