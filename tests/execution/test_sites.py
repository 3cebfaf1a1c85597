"""What a site has set up, or allows, is respected."""

import os
import re
import sys

import dask
import pytest

from sgdlimit import machine
from sgdlimit.config import schema
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.costs import durations
from sgdlimit.execution.cluster import dask_internals, queue

from helpers import BIN, run, write_config

JOBQUEUE = dask_internals.jobqueue()

SWEEP = {"kind": "sweep", "d": 32, "gamma": 1}


def job_script(kind, tmp_path, **settings):
    settings.setdefault("options", {})["log_directory"] = str(tmp_path)
    options = queue.cluster_options(ClusterSettings(kind=kind, **settings), 0, tmp_path, {})
    for key in "security", "shared_temp_directory", "silence_logs", "scheduler_options":
        del options[key]
    job = {"slurm": JOBQUEUE.slurm.SLURMJob, "sge": JOBQUEUE.sge.SGEJob}[kind]
    return job("tls://head:1", name="job0", **options).job_script()


def test_dasks_own_config_is_used_and_a_configs_options_outrank_it(tmp_path):
    site = {"cores": 8, "memory": "32GiB", "python": "/site/python", "queue": "long"}
    site |= {"job-script-prologue": ["module load x"], "worker-extra-args": ["--memory-limit", "1"]}
    with dask.config.set({f"jobqueue.slurm.{key}": value for key, value in site.items()}):
        script = job_script("slurm", tmp_path)
        own = job_script(
            "slurm",
            tmp_path,
            workers_per_job=2,
            options={"Job-Script-Prologue": "ml y", "queue": None},
        )
    for line in "--cpus-per-task=8", "--mem=32G", "-p long", "module load x\n", "/site/python -m":
        assert line in script
    assert re.findall(r"--memory-limit (\S+)", script)[-1] == "1"
    assert "--nworkers 8" in script
    for line in "--cpus-per-task=2", "--nworkers 2", "\nml y\n", "-p long":
        assert line in own
    assert "module load x" not in own


def test_grid_engine_is_asked_for_cores_and_memory(tmp_path):
    script = job_script("sge", tmp_path, workers_per_job=4)
    assert "#$ -pe smp 4\n" in script
    assert re.search(r"#\$ -l mem_free=4\d\dM\n", script)
    own = {"job_extra_directives": ["-pe threads 4"], "resource_spec": "h_vmem=2G"}
    script = job_script("sge", tmp_path, workers_per_job=4, options=own)
    assert re.findall(r"-pe \w+|-l [hm]_?[ve]\w+", script) == ["-l h_vmem", "-pe threads"]


@pytest.mark.parametrize(
    ("kind", "command", "printed"),
    [
        (
            "pbs",
            "qstat",
            "Job id Name User Time S Queue\n--\n12.head w me 0 Q b\n13.head w me 1 C b",
        ),
        ("sge", "qstat", "job-ID prior name user state\n--\n  12 0.5 w me qw\n  13 0.5 w me Eqw"),
        ("lsf", "bjobs", "JOBID USER STAT QUEUE\n12 me PEND normal"),
    ],
)
def test_the_job_lists_of_other_batch_systems_are_read(
    kind, command, printed, tmp_path, monkeypatch
):
    (program := tmp_path / command).write_text(f"#!/bin/sh\necho '{printed}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list(queue.listed_jobs(kind)) == ["12"]
    program.write_text("#!/bin/sh\necho cannot connect >&2; exit 1\n")
    with pytest.raises(RuntimeError, match=f"{command} fails: cannot connect"):
        queue.listed_jobs(kind)


def test_cores_and_memory_are_within_a_slurm_jobs_limits(monkeypatch):
    with monkeypatch.context() as job:
        job.setenv("SLURM_CPUS_PER_TASK", "1")
        job.setenv("SLURM_MEM_PER_NODE", "900")
        assert machine.cores() == 1
        with pytest.raises(ValueError, match=r"this machine has 0\.944 GB"):
            machine.require_memory("it", 1e9)
    with monkeypatch.context() as job:
        job.setenv("SLURM_CPUS_ON_NODE", "3")
        job.setenv("SLURM_MEM_PER_CPU", "100")
        assert machine.memory() == 300 * 2**20


def test_cores_and_memory_are_within_a_containers_limits(require):
    require("unshare", namespaces=True)
    script = """
        mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup
        group=.$(sed -n '$s/.*://p' /proc/self/cgroup); mkdir -p $group
        echo 100000 100000 >$group/cpu.max; echo 700000000 >memory.max
        exec "$0" -c 'from sgdlimit import machine; print(machine.cores(), machine.memory())'
    """
    assert run(["unshare", "-m", "sh", "-c", script, sys.executable]).stdout == "1 700000000\n"


def simulate_job(work, *flags, device="cuda", **environment):
    study = SWEEP | {"device": device, "d": 10**9, "seeds": 10**4 if device == "cuda" else 256}
    write_config(work, {"s": study}, cluster={"job_cpu_hours": 1000})
    command = [BIN / "sgdlimit", "run", "-n", *flags]
    jobs = run(command, cwd=work, env=os.environ | environment).stdout.split("\nrule ")
    return next(job for job in jobs if job.startswith("simulate:"))


@pytest.mark.slow
def test_a_sites_own_profile_is_found_first_and_gets_jobs_of_one_node(tmp_path):
    (profile := tmp_path / "etc/snakemake/slurm").mkdir(parents=True)
    (profile / "config.yaml").write_text(
        "executor: slurm\njobs: 10\ncores: 5000\ndefault-resources: {slurm_partition: theirs}\n"
    )
    site = {"XDG_CONFIG_HOME": str(tmp_path / "etc")}
    for flags, variables in (["--profile", "slurm"], {}), ([], {"SNAKEMAKE_PROFILE": "slurm"}):
        job = simulate_job(tmp_path / "work", *flags, device="cpu", **site | variables)
        assert "slurm_partition=theirs" in job
        assert "threads: 16\n" in job
        assert re.search(r"mem_mb=\d{4,5},", job)


@pytest.mark.slow
def test_a_job_has_a_core_for_each_gpu_on_one_node_and_time_for_those_gpus(tmp_path):
    def minutes(job):
        return int(re.search(r"runtime=(\d+)", job)[1])

    cores = "--cores=64"  # A dry run would otherwise have one.
    one = simulate_job(tmp_path, "--profile=slurm-gpu", cores)
    eight = simulate_job(
        tmp_path, "--profile=slurm-gpu", cores, "--set-resources", "simulate:gpu=8"
    )
    two = simulate_job(
        tmp_path, "--profile=slurm", cores, "--set-resources", "simulate:gres=gpu:h100:2"
    )
    assert all(x in eight for x in ("gpu=8", "nodes=1", "threads: 8\n"))
    assert "threads: 2\n" in two
    assert "gpu=" not in two.replace("gres=gpu", "")
    assert "threads:" not in one  # Snakemake leaves out a single thread.
    (study,) = schema.load([tmp_path / "config.yaml"], {}).studies.values()
    estimate = sum(durations.run_seconds(case, case.seeds) for case in study.cases) / 60
    assert minutes(one) > 2 * estimate > 20
    assert minutes(one) > minutes(two) > minutes(eight)
