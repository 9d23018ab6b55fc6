"""Pairing a fast function that has no derivatives with the plain one that it equals."""

from collections.abc import Callable
from typing import Any

import jax


def with_plain_derivatives(fast: Callable[..., jax.Array], plain: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Evaluate by `fast`; under any derivative, forward or reverse and of any order, `plain` takes over."""
    function = jax.custom_jvp(fast)

    @function.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return jax.jvp(plain, primals, tangents)

    return function
