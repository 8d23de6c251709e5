"""`forelens fit jacobian` and `forelens fit tuned`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option, Typer, echo

import forelens as fl
from forelens.cli import options as flag
from forelens.cli.options import given
from forelens.escaping import printable

app = Typer(no_args_is_help=True, help="Fit a lens to a model. Run it again to resume.")

Out = Annotated[
    Path, Option(metavar="FILE", help="A .safetensors file, or .pt for the released format.")
]
Corpus = Annotated[
    str | None,
    Option(metavar="FILE", help="Text, or JSON Lines or Parquet with `text`.  [default: WikiText]"),
]


@app.command()
def jacobian(
    context: Context,
    out: Out,
    model: flag.Model = None,
    corpus: Corpus = None,
    prompts: Annotated[int | None, Option(help="Of 128 tokens each.  [default: 100]")] = None,
    layers: Annotated[
        str | None,
        Option(metavar="START:STOP", help="A Python slice; low layers cost most.  [default: all]"),
    ] = None,
    revision: flag.Revision = None,
    device: flag.Device = None,
    dtype: flag.Dtype = None,
    trust_remote_code: flag.TrustRemoteCode = None,
    ray: flag.Ray = None,
    gpus_per_worker: flag.GpusPerWorker = None,
) -> None:
    """The mean Jacobian from each layer to the last, as in the released lenses."""
    made = fl.fit_jacobian(**given(**context.params)).provenance
    echo(printable(f"Wrote {out}, from {made['n_prompts']} prompts."))
    echo(f"Convergence: δ = {made['convergence']:.4f}. The released fits stop below 0.002.")


@app.command()
def tuned(
    context: Context,
    out: Out,
    model: flag.Model = None,
    corpus: Corpus = None,
    tokens: Annotated[int | None, Option(help="The token budget.  [default: 65536]")] = None,
    prompts: Annotated[int | None, Option(help="Stop sooner, after this many pieces.")] = None,
    revision: flag.Revision = None,
    device: flag.Device = None,
    dtype: flag.Dtype = None,
    trust_remote_code: flag.TrustRemoteCode = None,
    ray: flag.Ray = None,
    gpus_per_worker: flag.GpusPerWorker = None,
) -> None:
    """A correction for each layer, trained to give the model's next-token distribution."""
    made = fl.fit_tuned(**given(**context.params)).provenance
    wrote = printable(f"Wrote {out}, from {made['tokens']:,} tokens.")
    echo(f"{wrote} Held-out KL from the model, in nats:")
    echo("layer   tuned   logit")
    for layer, pair in enumerate(zip(made["held_out_kl"], made["held_out_logit_kl"], strict=True)):
        echo(f"{layer:5} {pair[0]:7.3f} {pair[1]:7.3f}")
