"""The `sgdlimit` command, with a function for each subcommand, whose docstring is its help.

`run` and `resume` hand their arguments to Snakemake, with the Snakefile that ships with the
package. Each function imports what it needs itself, so that the command starts at once.
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from sgdlimit import __version__

app = typer.Typer(
    help="Check that one-pass SGD follows its ODE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_PASS_ON_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}
# With -P, a file in the working folder cannot take the place of a module.
_SNAKEMAKE = [sys.executable, "-P", "-m", "snakemake"]
# With these flags of Snakemake's, its own output is shown. Our bars need its hook `onstart`.
_VERBOSE = {"-n", "--dry-run", "--dryrun", "-p", "--printshellcmds", "--verbose", "--no-hooks"}
_ShowLog = Annotated[
    bool, typer.Option("--show-log", help="Show Snakemake's log, in place of logs/snakemake.log.")
]
_ConfigFiles = Annotated[
    list[Path] | None,
    typer.Option("--configfile", help="The config; by default config.yaml, or the shipped one."),
]


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    """Exit with one line, and no traceback, on an error that a user's input can cause."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"sgdlimit: {error}")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"sgdlimit {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Print the version.", callback=_print_version, is_eager=True
)


# Typer calls this before any subcommand, and takes the command's own options from its arguments.
@app.callback()
def _refuse_unsupported_systems(version: Annotated[bool, _VERSION] = False) -> None:
    from sgdlimit import machine

    machine.refuse_windows()


@app.command()
def init(
    folder: Path,
    example: Annotated[
        str | None,
        typer.Option(help="Start from this shipped example. 'sgdlimit examples' lists them."),
    ] = None,
) -> None:
    """Make a folder with a config to start from: a short one, or an example."""
    from sgdlimit.config import examples

    with _exit_on_error():
        examples.copy(example, folder)
    print(f"Wrote {folder / 'config.yaml'}. There, try 'sgdlimit plan' and then 'sgdlimit run'.")


@app.command("examples")
def list_examples() -> None:
    """List the configs that 'sgdlimit init --example' can start from."""
    from sgdlimit.config import examples

    print(examples.table())


def _profile(name: str) -> str:
    """Return what to pass to Snakemake for `--profile name`, which picks a set of default flags.

    That is the folder of our profile of this name. It is just the name if we have none, or if
    Snakemake finds one of the user's or the site's.
    """
    from sgdlimit.config.origin import SHIPPED
    from sgdlimit.execution.snakemake_internals import has_profile

    is_shipped = name.lower() in ("slurm", "slurm-gpu")
    if not is_shipped or has_profile(name):
        return name
    if importlib.util.find_spec("snakemake_executor_plugin_slurm") is None:
        sys.exit("sgdlimit: this profile needs: pip install snakemake-executor-plugin-slurm")
    return str(SHIPPED / "workflow" / "profiles" / name.lower())


def _study_name(target: str, configs: list[dict[str, Any]]) -> str:
    """Return a target of Snakemake's, spelled as in the configs if it is a study's name."""
    from sgdlimit import checks

    sections = [config[key] for config in configs for key in config if key.lower() == "studies"]
    names = [name for section in sections if isinstance(section, dict) for name in section]
    return checks.known_spelling(target, names) or target


def _snakemake_arguments(flags: list[str]) -> list[str]:
    """Return Snakemake's arguments for the user's targets and flags.

    They name our Snakefile, spell studies as the config does, find our profiles, and ask for all
    cores unless something else says how many.
    """
    from sgdlimit.config import yamlfile
    from sgdlimit.config.origin import SHIPPED, config_files
    from sgdlimit.execution.snakemake_internals import lacks_cores

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        "--configfile", "--configfiles", type=Path, nargs="+", action="extend", default=[]
    )
    known, _ = parser.parse_known_args(flags)
    with _exit_on_error():  # Snakemake would read these first, and not say where a fault is.
        configs = [yamlfile.read(file)[0] for file in known.configfile]
    # The targets, which are files or studies to make, come before the first flag.
    targets = list(itertools.takewhile(lambda flag: not flag.startswith("-"), flags))
    if targets:
        with contextlib.suppress(ValueError):  # With --directory, the config is another one.
            configs = configs or [yamlfile.read(file)[0] for file in config_files([])]
    passed = [_study_name(target, configs) for target in targets]
    for previous, flag in itertools.pairwise(["", *flags[len(targets) :]]):
        if previous == "--profile":
            passed.append(_profile(flag))
        elif flag.startswith("--profile="):
            passed.append(f"--profile={_profile(flag.removeprefix('--profile='))}")
        else:
            passed.append(flag)
    arguments = ["--snakefile", str(SHIPPED / "Snakefile"), *passed]
    return ["--cores", "all", *arguments] if lacks_cores(arguments) else arguments


def _run_snakemake(arguments: list[str], show_log: bool) -> None:
    """Become Snakemake if its own output is wanted, and else run it behind our progress bars."""
    if show_log or _VERBOSE & set(arguments):
        os.execv(sys.executable, [*_SNAKEMAKE, *arguments])
    from sgdlimit.execution import terminal

    terminal.run(arguments)


@app.command(context_settings=_PASS_ON_ARGUMENTS)
def run(context: typer.Context, show_log: _ShowLog = False) -> None:
    """Run the workflow here, on all cores. Arguments go to Snakemake: -n, --cores 8, a study's
    name, --configfile FILE, --profile slurm."""
    _run_snakemake(_snakemake_arguments(context.args), show_log)


@app.command(context_settings=_PASS_ON_ARGUMENTS)
def resume(context: typer.Context, show_log: _ShowLog = False) -> None:
    """Remove the lock of a run that has ended, and go on. Give it that run's arguments."""
    arguments = _snakemake_arguments(context.args)
    command = [*_SNAKEMAKE, *arguments, "--unlock"]
    unlocked = subprocess.run(command, capture_output=True, text=True, check=False)
    if unlocked.returncode:
        sys.exit(unlocked.stdout + unlocked.stderr)
    _run_snakemake(arguments, show_log)


@app.command()
def plan(
    files: _ConfigFiles = None,
    cores: Annotated[
        int | None,
        typer.Option("--cores", "-c", min=1, help="Predict a run's time on so many cores."),
    ] = None,
) -> None:
    """Print what each study will cost, and how much of it is cached."""
    # Its trials must have one thread, as a job's work has. NumPy reads these when it is imported.
    os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")})
    from sgdlimit.config import schema
    from sgdlimit.config.origin import config_files

    with _exit_on_error():
        config = schema.load(config_files(files or []))
    from sgdlimit.execution.plan import table

    print(table(config, cores))


@app.command()
def prune(
    files: _ConfigFiles = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only say how much.")] = False,
) -> None:
    """Delete cached batches that no study needs: neither the config's, nor any that another config
    left in results/. Results are never touched."""
    from sgdlimit.config.origin import config_files
    from sgdlimit.execution import pruning

    with _exit_on_error():
        unneeded = pruning.unneeded_files(config_files(files or []), Path("results"))
        size = sum(file.stat().st_size for file in unneeded)
        if not dry_run:
            pruning.delete(unneeded)
    outcome = "Would free" if dry_run else "Freed"
    print(f"{outcome} {size / 1e6:,.1f} MB in {len(unneeded):,} files.")


@app.command()
def claims(
    results: Annotated[Path, typer.Argument(help="The results' folder.")] = Path("results"),
    files: Annotated[
        list[Path] | None,
        typer.Option("--configfile", help="The config; by default each study's last."),
    ] = None,
) -> None:
    """Print the claims and verdicts of the finished studies, and say which are out of date."""
    from sgdlimit.execution import staleness

    if not (folders := sorted(file.parent for file in results.glob("*/claims.json"))):
        sys.exit(f"sgdlimit: {results} holds no finished study")
    with _exit_on_error():
        table, damage = staleness.verdict_table(folders, files or [])
    print(table)
    if damage:
        sys.exit("\n".join(f"sgdlimit: {error}" for error in damage))
