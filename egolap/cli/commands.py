"""All commands. Each is its arguments, one call into the library, and its output."""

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
