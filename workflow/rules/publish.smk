# These rules write the files that users open. With `update`, Snakemake does not delete the old ones
# first, or after a failure. The jobs replace each file in one step, so Snakemake keeps no backups.
# `RUN` is the `sgdlimit.snakefile.Run` that the Snakefile made.


rule settings:
    input:
        unpack(RUN.inputs("settings")),
        config=lambda wildcards: ancient(RUN.config_files),
    output:
        update("results/{study}/settings.json"),
    log:
        text="logs/{study}/settings.log",
        events="logs/{study}/settings.jsonl",
    priority: RUN.instant_job_priority
    localrule: True
    conda:
        RUN.environment
    params:
        job=RUN.command,
        settings=lambda wildcards: RUN.settings(wildcards.study),
        origin=lambda wildcards: RUN.origin(wildcards.study),
    shell:
        "printf '%s\\n' {params.settings:q} {params.origin:q} | {params.job:q} settings "
        "--output {output:q} --events {log.events:q} 2>&1 | tee -i {log.text:q}"


rule publish_tables:
    input:
        lambda wildcards: f"{RUN.work_folder(wildcards.study)}/tables",
    output:
        folder=update(directory("results/{study}/trajectories.zarr")),
        cases=update("results/{study}/cases.csv"),
        claims=update("results/{study}/claims.json"),
    log:
        text="logs/{study}/publish_tables.log",
        events="logs/{study}/publish_tables.jsonl",
    priority: RUN.instant_job_priority
    localrule: True
    conda:
        RUN.environment
    params:
        job=RUN.command,
    shell:
        "{params.job:q} publish {input:q} --output {output.folder:q} "
        "--events {log.events:q} 2>&1 | tee -i {log.text:q}"


use rule publish_tables as publish_figures with:
    input:
        lambda wildcards: f"{RUN.work_folder(wildcards.study)}/figures",
    output:
        folder=update(directory("results/{study}/figures")),
    log:
        text="logs/{study}/publish_figures.log",
        events="logs/{study}/publish_figures.jsonl",


rule report:
    input:
        unpack(RUN.inputs("report", results=STUDY_FILES)),
    output:
        update("results/report.html"),
    log:
        text="logs/report.log",
        events="logs/report.jsonl",
    localrule: True
    conda:
        RUN.environment
    params:
        job=RUN.command,
    shell:
        "{params.job:q} report {input.settings:q} --output {output:q} "
        "--events {log.events:q} 2>&1 | tee -i {log.text:q}"
