"""The one table from ATen operator to JAX.

A row's function takes all positional arguments of the operator's schema, and those that are keywords there as keywords.
The function is not given devices or types: its result is cast to the type of PyTorch's result. An operator without a
row is decomposed toward core ATen, and is refused if one of its parts does not have a row either.
"""

from collections.abc import Callable

from jaxpure.pytorch.operators import elementwise, fourier, indexing, layers, reductions, sampling, shapes, spatial
from jaxpure.pytorch.values import Value

OPERATORS: dict[str, Callable[..., Value]] = {
    name if "." in name else f"{name}.default": function
    for kind in (elementwise, shapes, indexing, reductions, layers, spatial, fourier, sampling)
    for names, function in kind.ROWS.items()
    for name in names.split()
}
RANDOM = {name for name, function in OPERATORS.items() if function in sampling.ROWS.values()}
"""The names of the random operators, whose functions take a key and the result's shape first."""
LAYERS = {name for name, function in OPERATORS.items() if function in layers.ROWS.values() or "_fft" in name}
"""The names of the convolutions, norms, matrix products and Fourier transforms, which round differently in PyTorch."""
