# These rules turn the cache into results. A study's store has one writer.


rule aggregate:
    input:
        settings=rules.settings.output[0],
        runs=lambda wildcards: expand(
            "results/{{study}}/.simulated-{part}", part=PLAN.parts(wildcards.study)
        ),
    output:
        store=directory("results/{study}/trajectories.zarr"),
        cases="results/{study}/cases.csv",
        claims="results/{study}/claims.json",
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
        "{params.plan.python:q} aggregate {input.settings:q} {output:q} "
        "--site {params.plan.site:q} 2>&1 | tee -i {log:q}"


rule plot:
    input:
        settings=rules.settings.output[0],
        store=rules.aggregate.output.store,
    output:
        directory("results/{study}/figures"),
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
        "{params.plan.python:q} plot {input:q} {output:q} 2>&1 | tee -i {log:q}"


rule report:
    input:
        expand("results/{study}/{file}", study=PLAN.names, file=STUDY_FILES),
    output:
        "results/report.html",
    log:
        "logs/report.log",
    localrule: True
    conda:
        "../../envs/environment.yaml"
    params:
        plan=PLAN,
    shell:
        "{params.plan.python:q} report {input:q} {output:q} 2>&1 | tee -i {log:q}"
