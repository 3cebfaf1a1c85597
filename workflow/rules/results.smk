# These rules run nothing. They tell Snakemake which files each mark stands for, so that a file can
# be asked for by its name. Snakemake leaves the outputs of such a rule in place.


rule:
    name:
        "settings of a study"
    input:
        lambda wildcards: RUN.marks.as_input(".requested", wildcards.study),
    output:
        "results/{study}/settings.json",
    priority: RUN.priority_of_instant_jobs


rule:
    name:
        "store and tables of a study"
    input:
        lambda wildcards: RUN.marks.as_input(".aggregated", wildcards.study),
        ancient("results/{study}/settings.json"),
    output:
        directory("results/{study}/trajectories.zarr"),
        "results/{study}/cases.csv",
        "results/{study}/claims.json",
    priority: RUN.priority_of_instant_jobs


rule:
    name:
        "figures of a study"
    input:
        lambda wildcards: RUN.marks.as_input(".plotted", wildcards.study),
    output:
        directory("results/{study}/figures"),


rule:
    name:
        "page of all studies"
    input:
        lambda wildcards: RUN.marks.as_input(".reported", RUN.names[0]),
    output:
        "results/report.html",
