"""A profile of one network evaluation and of one gradient: the times in XLA's trace, summed by kind of operation."""

import collections
import gzip
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd

from benchmarks.common import default_setting, parser
from benchmarks.scripts import run_script
from benchmarks.tables import write_tables
from jaxpure.errors import RunError
from jaxpure.models.adapters import ScoreModel
from jaxpure.report.text import Display, percent

# The first pattern to match an instruction's name and source operation gives its kind.
KINDS = {
    "fused convolutions": r"jaxpure_(forward|backward)",
    "fused attention": r"jaxpure_attention",
    "Winograd matrix products": r"at[ck],ack",
    "direct convolutions": r"conv_general|cudnn-conv",
    "dense layers and attention": r"dot_general|gemm|cublas|fmha|^ynn_fusion\S* $",
    "normalisation sums": r"reduce",
    "Winograd transforms and concatenations": r"concatenate",
    "copies and transposes": r"copy|transpose_",
    "norm, SiLU, bias and residual passes": r"",
}


def profile(
    function: Callable[[ScoreModel, jax.Array], jax.Array], score: ScoreModel, x: jax.Array
) -> dict[str, float]:
    """The share of each kind of operation in the time of one call, the largest first."""
    compiled = jax.jit(function).lower(score, x).compile()
    text = compiled.as_text()
    sources = dict(re.findall(r'%(\S+) = .*op_name="([^"]*)"', text))
    sources |= dict(re.findall(r'%(\S+) = .*custom_call_target="(jaxpure_\w+)"', text))
    compiled(score, x).block_until_ready()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            compiled(score, x).block_until_ready()
        trace = json.loads(gzip.decompress(next(Path(folder).rglob("perfetto_trace.json.gz")).read_bytes()))
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    # A CPU operation that hands its work to other threads ends with an event of its own.
    ends = {event["name"][5:]: event["ts"] for event in events if event["name"].startswith("end: ")}
    totals: collections.Counter[str] = collections.Counter()
    for event in events:
        if name := event.get("args", {}).get("hlo_op"):
            kind = next(
                kind for kind, pattern in KINDS.items() if re.search(pattern, f"{name} {sources.get(name, '')}")
            )
            totals[kind] += ends[name] - event["ts"] if name in ends else event["dur"]
    if not totals.total():
        raise RunError("XLA's trace does not contain any operation on this device.")
    return {kind: spent / totals.total() for kind, spent in totals.most_common()}


PROGRAMS = {
    "evaluation": lambda score, x: score(x, 0.1),
    "gradient": lambda score, x: jax.grad(lambda x: jnp.square(score(x, 0.1)).sum())(x),
}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--out", type=Path, help="A folder for the table.")
    arguments = options.parse_args()
    (score, x), device = default_setting(arguments.score), jax.local_devices()[0].device_kind
    shares = {}
    for name, function in PROGRAMS.items():
        shares[name] = profile(function, score, x)
        print(f"One {name}, batch {len(x)}")
        print(*(f"{share:6.1%}  {kind}" for kind, share in shares[name].items()), sep="\n")
        if arguments.out:
            table = pd.DataFrame(shares).fillna(0).rename_axis("work").reset_index()
            columns = {"work": table.work} | {program: map(percent, table[program]) for program in shares}
            title = f"Shares of the time of {arguments.score} on {device}, at batch {len(x)}"
            table = table.assign(model=arguments.score, device=device, batch=len(x))
            write_tables(arguments.out, {"profile": table}, [Display.of_columns("profile", title, columns)])


if __name__ == "__main__":
    run_script(main)
