"""Where the time of one evaluation, and of one gradient, goes: XLA's trace, summed by kind of operation."""

import collections
import gzip
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.common import default_setting, parser
from jaxpure.models.adapters import ScoreModel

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


def profile(function: Callable[[ScoreModel, jax.Array], jax.Array], score: ScoreModel, x: jax.Array) -> None:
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
    for kind, spent in totals.most_common():
        print(f"{spent / totals.total():6.1%}  {kind}")


def main() -> None:
    score, x = default_setting(parser(__doc__).parse_args().score)
    print(f"One evaluation, batch {len(x)}")
    profile(lambda score, x: score(x, 0.1), score, x)
    print("One gradient")
    profile(lambda score, x: jax.grad(lambda x: jnp.square(score(x, 0.1)).sum())(x), score, x)


if __name__ == "__main__":
    main()
