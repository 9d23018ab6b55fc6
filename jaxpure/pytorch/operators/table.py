"""The one table from ATen operator to JAX.

A row's function takes all positional arguments of the operator's schema, and those that are keywords there as keywords.
It is not told of devices or types: its result is cast to the type that PyTorch's has. An operator without a row is
decomposed toward core ATen, and refused if some part still has none.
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
"""The names of the convolutions, norms, matrix products and Fourier transforms, whose last bits are never PyTorch's."""
