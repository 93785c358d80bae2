"""Weights in, weights out, and serving."""

import os
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from egolap.cli.options import Checkpoint, Json, Overrides
from egolap.cli.output import show

app = typer.Typer()


@app.command("import")
def import_weights(
    source: Annotated[
        str, Argument(help="PaliGemma, SmolVLM or an openpi checkpoint: a hub name, gs:// URL or folder.")
    ],
    out: Annotated[str, Option(help="Where the checkpoint goes.")],
    overrides: Overrides = None,
    like: Annotated[str | None, Option(help="The release whose conventions an openpi checkpoint follows.")] = None,
    tokenizer: Annotated[str | None, Option(help="A hub name, folder or file, if the source has none.")] = None,
    as_json: Json = False,
) -> None:
    """Make a checkpoint from released weights."""
    _keep_to_cpu()
    from egolap.conversion.convert import import_checkpoint

    show(import_checkpoint(source, out, like, tokenizer, overrides or ()), as_json)


@app.command()
def export(
    checkpoint: Checkpoint,
    out: Annotated[str, Option(help="The folder to write.")],
    layout: Annotated[Literal["transformers", "openpi"], Option("--format", help="Whose layout.")] = "transformers",
    as_json: Json = False,
) -> None:
    """Write a checkpoint's weights for transformers or openpi."""
    _keep_to_cpu()
    from egolap.conversion.convert import export_checkpoint

    show(export_checkpoint(checkpoint, out, layout), as_json)


@app.command()
def serve(
    checkpoint: Checkpoint,
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    embodiment: Annotated[str | None, Option(help="The robot, if the checkpoint knows several.")] = None,
    precision: Annotated[Literal["float32", "bfloat16"], Option(help="Of the computation.")] = "float32",
    seed: Annotated[int, Option(min=0, help="Of the expert's noise.")] = 0,
    top_speed: Annotated[float | None, Option(help="Of a tool, in m/s. By default, 8.")] = None,
    top_turn_rate: Annotated[float | None, Option(help="Of a tool, in degrees a second. By default, 1800.")] = None,
    top_joint_speed: Annotated[
        float | None, Option(help="In degrees a second. By default, 1.5 times each joint's fastest in the recordings.")
    ] = None,
    workspace: Annotated[
        tuple[float, float, float, float, float, float] | None,
        Option(metavar="X Y Z X Y Z", help="The tool's box, in metres. By default, 5 cm around the recordings'."),
    ] = None,
    prompt: Annotated[str | None, Option(help="The instruction, for clients that send none.")] = None,
    rows: Annotated[
        int | None, Option(min=1, help="Send only a chunk's first rows, for a client that insists.")
    ] = None,
) -> None:
    """Serve the policy to robots, over a websocket. Clients must give EGOLAP_TOKEN, if it is set."""
    from egolap.serving.server import serve

    token = os.environ.get("EGOLAP_TOKEN", "")
    serve(
        checkpoint,
        host,
        port,
        token,
        precision,
        seed,
        embodiment,
        top_speed,
        top_turn_rate,
        top_joint_speed,
        workspace,
        prompt,
        rows,
    )


def _keep_to_cpu() -> None:
    """Converting needs no accelerator, and opening one host's TPUs would wait for the other hosts of its slice."""
    os.environ["JAX_PLATFORMS"] = "cpu"
