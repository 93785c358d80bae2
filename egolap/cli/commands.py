"""All commands. Each is its arguments, one call into the library, and its output."""

from typing import Annotated

import typer

from egolap.cli import data, experiments, results, training, weights

app = typer.Typer(
    help="GRPO post-training for vision-language-action models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)
for group in (training, data, results, experiments, weights):
    app.add_typer(group.app)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(version("egolap"))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    """Those that come before a command."""
