"""The `sgdlimit` command. Imports are late, so that it starts at once."""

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


@app.callback()
def _commands() -> None:
    """Check that one-pass SGD follows its ODE."""


@app.command()
def claims(
    results: Annotated[Path, typer.Argument(help="The results' folder.")] = Path("results"),
) -> None:
    """Print the claims and verdicts of the finished studies."""
    from sgdlimit.snakefile import verdicts

    if not (files := sorted(results.glob("*/claims.json"))):
        raise SystemExit(f"sgdlimit: {results} holds no finished study")
    print(verdicts(files))
