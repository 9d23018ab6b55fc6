"""An operation with a plain version and a kernel for some platforms, as JAX primitives.

The kernel is chosen when a program is lowered, so one trace serves every platform. Derivatives along the weights,
`vmap` over them, and second derivatives that no kernel serves use the plain version. So does `jax.export`, whose
programs must run without jaxpure.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

Function = Callable[[Any, Any], Any]
"""A function of two pytrees: `images`, whose arrays lead with the batch axis as the results do, and `weights`."""


class Passes(NamedTuple):
    """An operation and its first derivative.

    The images of `tangent` are an input and its change, and it returns the change of the output. `backward` is its
    transpose: the images are an input and a cotangent of the output, and it returns the input's.
    """

    forward: Function
    tangent: Function
    backward: Function


def _flat(function: Function) -> Callable[..., list[Any]]:
    return lambda *leaves, tree: jax.tree.leaves(function(*tree.unflatten(leaves)))


class _Pass:
    """One pass as a primitive. `shapes` gives the abstract values of the results from those of the arguments.

    A function that is linear in the second of its two images has a `transpose(cotangent, images, weights)`, which
    returns a cotangent for each of the images. `in_parts` is the same function, for its derivative along the first.
    """

    def __init__(
        self,
        name: str,
        plain: Function,
        kernels: Mapping[str, Function],
        shapes: Function,
        transpose: Callable[[Any, Any, Any], Any] | None = None,
        in_parts: Function | None = None,
    ) -> None:
        self._in_parts = _flat(in_parts or plain)
        self._plain, self._shapes, self._transpose = _flat(plain), shapes, transpose
        self._primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(self._plain)
        primitive.def_abstract_eval(_flat(shapes))
        ad.primitive_jvps[primitive] = self._jvp
        batching.primitive_batchers[primitive] = self._vmap
        if transpose:
            ad.primitive_transposes[primitive] = self._transposed
        mlir.register_lowering(primitive, mlir.lower_fun(self._plain))
        for platform, kernel in kernels.items():
            mlir.register_lowering(primitive, functools.partial(self._lower, _flat(kernel)), platform=platform)

    def __call__(self, images: Any, weights: Any) -> Any:
        leaves, tree = jax.tree.flatten((images, weights))
        return self._results(tree, map(jax.typeof, leaves)).unflatten(self._primitive.bind(*leaves, tree=tree))

    def _lower(self, kernel: Callable[..., list[Any]], context: Any, *operands: Any, tree: PyTreeDef) -> Any:
        exporting = context.module_context.lowering_parameters.for_export
        return mlir.lower_fun(self._plain if exporting else kernel)(context, *operands, tree=tree)

    def _results(self, tree: PyTreeDef, avals: Iterable[Any]) -> PyTreeDef:
        return jax.tree.structure(self._shapes(*tree.unflatten(avals)))

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, tree: PyTreeDef) -> Any:
        moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
        images = tree.children()[0]
        along_images = moving[-1] < images.num_leaves
        if along_images and self._transpose and moving[0] >= (first := images.children()[0].num_leaves):
            change = map(ad.instantiate_zeros, tangents[first : images.num_leaves])
            changed = *primals[:first], *change, *primals[images.num_leaves :]
            return self._primitive.bind(*primals, tree=tree), self._primitive.bind(*changed, tree=tree)
        function = self._in_parts if along_images else self._plain

        def at(moved: dict[int, Any]) -> list[Any]:
            return function(*(moved.get(index, value) for index, value in enumerate(primals)), tree=tree)

        return jax.jvp(at, ({index: primals[index] for index in moving},), ({i: tangents[i] for i in moving},))

    def _transposed(self, cotangents: Sequence[Any], *leaves: Any, tree: PyTreeDef) -> list[Any]:
        assert self._transpose
        images, weights = tree.unflatten(leaves)
        avals = (leaf.aval if ad.is_undefined_primal(leaf) else jax.typeof(leaf) for leaf in leaves)
        cotangent = self._results(tree, avals).unflatten(map(ad.instantiate_zeros, cotangents))
        found = jax.tree.leaves((self._transpose(cotangent, images, weights), weights))
        return [value if ad.is_undefined_primal(leaf) else None for leaf, value in zip(leaves, found, strict=True)]

    def _vmap(self, leaves: Sequence[Any], axes: Sequence[int | None], *, tree: PyTreeDef) -> Any:
        """The batching rule, which merges the mapped axis into the batch."""
        count = tree.children()[0].num_leaves
        if any(axis is not None for axis in axes[count:]):
            results = jax.vmap(functools.partial(self._plain, tree=tree), tuple(axes))(*leaves)
            return results, [0] * len(results)
        size = next(leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None)
        images = [
            jnp.broadcast_to(leaf, (size, *leaf.shape)) if axis is None else jnp.moveaxis(leaf, axis, 0)
            for leaf, axis in zip(leaves[:count], axes[:count], strict=True)
        ]
        merged = (jax.lax.collapse(image, 0, 2) for image in images)
        results = self._primitive.bind(*merged, *leaves[count:], tree=tree)
        return [result.reshape(*images[0].shape[:2], *result.shape[1:]) for result in results], [0] * len(results)


def per_platform(
    name: str,
    plain: Passes,
    kernels: Mapping[str, Passes],
    results: Function,
    output: Function,
    in_parts: Mapping[str, Function] = {},  # noqa: B006
) -> Passes:
    """The passes as primitives, `tangent` and `backward` being each other's transpose.

    Two functions give abstract values: `results` those of `forward`, and `output` that of `tangent`, from its input.
    `in_parts` may give `tangent` and `backward` in a form whose own derivatives still use the kernel.
    """

    def make(which: str, shapes: Function, transpose: Any = None) -> _Pass:
        chosen = {platform: getattr(passes, which) for platform, passes in kernels.items()}
        return _Pass(f"{name}_{which}", getattr(plain, which), chosen, shapes, transpose, in_parts.get(which))

    tangent: _Pass = make(
        "tangent",
        lambda images, weights: output(images[0], weights),
        lambda cotangent, images, weights: (images[0], backward((images[0], cotangent), weights)),
    )
    backward: _Pass = make(
        "backward",
        lambda images, weights: images[0],
        lambda change, images, weights: (images[0], tangent((images[0], change), weights)),
    )
    return Passes(make("forward", results), tangent, backward)


def with_zeros(tangents: Any, weights: Any) -> tuple[Any, bool]:
    """The tangents with arrays in place of symbolic zeros, and whether any tangent in `weights` is nonzero."""
    weights_move = not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(weights))
    filled = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t, tangents)
    return filled, weights_move


def plain_passes(plain: Function) -> Passes:
    """The passes of `plain(x, weights)` by JAX's own derivatives."""
    return Passes(
        plain,
        lambda images, weights: jax.jvp(lambda x: plain(x, weights), images[:1], images[1:])[1],
        lambda images, weights: jax.vjp(lambda x: plain(x, weights), images[0])[1](images[1])[0],
    )


def with_kernels(name: str, plain: Function, kernels: Mapping[str, Passes], output: Function) -> Function:
    """`plain(x, weights)`, from one array to another, whose abstract value `output` gives.

    In float32, values and first derivatives along x use the platform's kernel.
    """
    passes = per_platform(name, plain_passes(plain), kernels, output, output)
    differentiable = jax.custom_jvp(lambda x, weights: passes.forward(x, weights))

    def jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> Any:
        (x, weights), (tangents, weights_move) = primals, with_zeros(tangents, tangents[1])
        if weights_move:
            return jax.jvp(plain, primals, tangents)
        return differentiable(x, weights), passes.tangent((x, tangents[0]), weights)

    differentiable.defjvp(jvp, symbolic_zeros=True)

    def function(x: jax.Array, weights: Any) -> Any:
        single = all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves((x, weights)))
        return (differentiable if single and x.size else plain)(x, weights)

    function.__name__ = name
    return jax.jit(function)


def with_plain_derivatives(fast: Callable[..., jax.Array], plain: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Evaluate by `fast`; under any derivative, forward or reverse and of any order, `plain` is used instead."""
    function = jax.custom_jvp(fast)

    @function.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return jax.jvp(plain, primals, tangents)

    return function
