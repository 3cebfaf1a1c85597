"""The `sgdlimit` command. Imports are late, so that it starts at once."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Check that one-pass SGD follows its ODE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
_Files = Annotated[
    list[Path] | None,
    typer.Option("--configfile", help="The config; by default config.yaml, or the shipped one."),
]


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"sgdlimit: {error}")


@app.command()
def init(folder: Path) -> None:
    """Make a folder with a short config to start from."""
    with _plain_errors():
        folder.mkdir(parents=True, exist_ok=True)
        if (file := folder / "config.yaml").exists():
            raise ValueError(f"{file} exists already, and was left as it is")
        file.write_bytes((Path(__file__).parent / "templates" / "config.yaml").read_bytes())
    print(f"Wrote {file}. In that folder, try 'sgdlimit plan' and then 'sgdlimit run'.")


def _snakemake(flags: list[str]) -> list[str]:
    """The command that runs the workflow with these flags of Snakemake's."""
    from sgdlimit.config import yamlfile
    from sgdlimit.snakefile import SHIPPED

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", type=Path, nargs="+", default=[])
    parser.add_argument("--cores", "-c", "--jobs", "-j", "--profile", dest="sized", nargs="?")
    known = parser.parse_known_args(flags)[0]
    with _plain_errors():  # Snakemake would read these first, and not say where a fault is.
        for file in known.configfile:
            yamlfile.read(file)
    for index, flag in enumerate(flags[:-1]):
        name = flags[index + 1]
        if flag == "--profile" and name in ("slurm", "slurm-gpu") and not Path(name).exists():
            flags[index + 1] = str(SHIPPED / "workflow" / "profiles" / name)
    cores = [] if known.sized else ["--cores", "all"]
    return [
        sys.executable,
        "-m",
        "snakemake",
        *cores,
        "--snakefile",
        str(SHIPPED / "Snakefile"),
        *flags,
    ]


@app.command(context_settings=_PASS_ON)
def run(context: typer.Context) -> None:
    """Run the workflow here, on all cores. Arguments go to Snakemake: -n, --cores 8, a study's
    name, --configfile FILE, --profile slurm."""
    os.execv(sys.executable, _snakemake(context.args))


@app.command(context_settings=_PASS_ON)
def resume(context: typer.Context) -> None:
    """Go on after a run was stopped or killed. Give it the arguments that the run had."""
    command = _snakemake(context.args)
    unlocked = subprocess.run([*command, "--unlock"], capture_output=True, text=True, check=False)
    if unlocked.returncode:
        sys.exit(unlocked.stdout + unlocked.stderr)
    os.execv(sys.executable, [*command, "--rerun-incomplete"])


@app.command()
def plan(files: _Files = None) -> None:
    """Print what each study will cost, and how much of it is cached."""
    from sgdlimit.config import schema
    from sgdlimit.snakefile import config_files

    with _plain_errors():
        config = schema.load(config_files(files or []))
    from sgdlimit.estimate import table

    print(table(config))


@app.command()
def prune(
    files: _Files = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only say how much.")] = False,
) -> None:
    """Delete cached batches that no study needs: neither the config's, nor any other that has a
    folder in results/. Results are never touched."""
    from sgdlimit import studies
    from sgdlimit.config import schema
    from sgdlimit.data import cache
    from sgdlimit.snakefile import config_files

    with _plain_errors():
        configs = [schema.load([file]) for file in config_files(files or [])]
        cases = [case for c in configs for study in c.studies.values() for case in study.cases]
        named = {name for config in configs for name in config.studies}
        for file in Path("results").glob("*/settings.json"):
            if file.parent.name not in named:
                cases += studies.parse(json.loads(file.read_text())["study"]).cases
        folders = {Path(config.cache).expanduser().resolve() for config in configs}
        unneeded = [file for folder in folders for file in cache.unneeded(folder, cases)]
        size = sum(file.stat().st_size for file in unneeded)
        for file in [] if dry_run else unneeded:
            file.unlink()
            if not any(file.parent.iterdir()):
                file.parent.rmdir()
    print(
        f"{'Would free' if dry_run else 'Freed'} {size / 1e6:,.1f} MB in {len(unneeded):,} files."
    )


@app.command()
def claims(
    results: Annotated[Path, typer.Argument(help="The results' folder.")] = Path("results"),
) -> None:
    """Print the claims and verdicts of the finished studies."""
    from sgdlimit.snakefile import verdicts

    if not (files := sorted(results.glob("*/claims.json"))):
        sys.exit(f"sgdlimit: {results} holds no finished study")
    print(verdicts(files))
