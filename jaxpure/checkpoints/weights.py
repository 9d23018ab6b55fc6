"""Selecting a network's tensors in a checkpoint: their wrapper key, their prefix, and plain or averaged weights."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxpure.checkpoints import flax_files, reading
from jaxpure.checkpoints.families import checkpoint_formats
from jaxpure.checkpoints.pipelines import latent_model
from jaxpure.checkpoints.reading import SHADOWS, STATISTIC, Tensors
from jaxpure.checkpoints.score_sde import FLAX_MARKER
from jaxpure.errors import InputError, refuse_oversized

_USUAL_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGE = re.compile(r"(?i:(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z]))|EMA|Ema(?![a-z])|(?<![A-Za-z])ema[A-Z]")
_UNUSED = re.compile(r"sigmas|.*\.(num_batches_tracked|relative_coords_table|relative_position_index)|sub_block1\..*")
_COUNTER = re.compile(r"(.*\.)?(n_averaged|initted|step|decay|num_updates|epoch)")
_NOT_TRAINED = re.compile(r"all_modules\.0\.W|.*\.running_(mean|var)")
_MOST_NETWORKS = 32


class Weights(NamedTuple):
    """A network's float32 tensors, without their prefix.

    `normalisation` has the `mean` and `std` that the file keeps as buffers. `remark` says which weights were loaded,
    if the file has several sets.
    """

    tensors: Tensors
    normalisation: dict[str, tuple[float, ...]]
    is_average: bool
    remark: str | None


class _Network(NamedTuple):
    """A network found in a checkpoint. `beside` holds the tensors of its state dict that belong to no network."""

    wrapper: str
    prefix: str
    tensors: Tensors
    beside: Tensors
    is_average: bool

    @property
    def name(self) -> str:
        return repr(f"{self.wrapper}.{self.prefix}".strip(".") or "the top level")

    def equals(self, other: "_Network") -> bool:
        same_keys = self.tensors.keys() == other.tensors.keys()
        return same_keys and all(np.array_equal(value, other.tensors[key]) for key, value in self.tensors.items())


def _networks_in(wrapper: str, state: Tensors) -> Iterator[_Network]:
    """Yield a network for each prefix under which the state dict has the marker key of a family."""
    markers = [re.escape(checkpoints.marker) for checkpoints in checkpoint_formats()]
    marked = re.compile(rf"(|.*?\.)(?:{'|'.join(markers)})")
    prefixes = list(dict.fromkeys(match[1] for key in state if (match := marked.match(key))))[: _MOST_NETWORKS + 1]
    owners = {key: max(filter(key.startswith, prefixes), key=len, default=None) for key in state}
    beside = {key: value for key, value in state.items() if owners[key] is None}
    for prefix in prefixes:
        own = {key.removeprefix(prefix): value for key, value in state.items() if owners[key] == prefix}
        counts_updates = f"{prefix.removesuffix('module.')}n_averaged" in state
        is_average = counts_updates or bool(_AVERAGE.search(f"{wrapper}.{prefix}"))
        yield _Network(wrapper, prefix, {k: v for k, v in own.items() if not _UNUSED.fullmatch(k)}, beside, is_average)


def _with_shadows(path: Path, network: _Network, wrapper: str, shadows: Tensors) -> _Network:
    """The network with its moving average, a list that follows the order of the trainable parameters."""
    trained = [key for key in network.tensors if not (_NOT_TRAINED.fullmatch(key) or STATISTIC.fullmatch(key))]
    if len(trained) != len(shadows):
        raise InputError(
            f"The moving average in {path} has {len(shadows)} tensors, but its model has {len(trained)} trainable "
            "tensors. Give --no-ema or ema=False to load the plain weights."
        )
    tensors = network.tensors | dict(zip(trained, shadows.values(), strict=True))
    return _Network(wrapper, "", tensors, network.beside, is_average=True)


def _single_network(path: Path, networks: list[_Network]) -> _Network:
    """The only network under the first usual wrapper, or else in the file. Identical copies count once."""
    wrappers = [name for name in _USUAL_WRAPPERS if any(network.wrapper == name for network in networks)]
    first, *others = (network for network in networks if not wrappers or network.wrapper == wrappers[0])
    for other in others:
        if not other.equals(first):
            raise InputError(
                f"{path} holds several different networks, {first.name} and {other.name}. Save the one that you want "
                "in a file of its own."
            )
    return first


def _choose_network(path: Path, states: dict[str, Tensors], ema: bool | None) -> tuple[_Network, str | None]:
    networks = [network for wrapper, state in states.items() for network in _networks_in(wrapper, state)]
    if not networks:  # The largest state dict is returned, and later refused because it matches no family.
        return _Network("", "", max(states.values(), key=len), {}, is_average=False), None
    if len(networks) > _MOST_NETWORKS:
        raise InputError(
            f"{path} holds more than {_MOST_NETWORKS} networks. Save the one that you want in a file of its own."
        )
    sizes = [tensor.size for network in networks for tensor in (network.beside | network.tensors).values()]
    refuse_oversized(path, 4 * sum(sizes), reading.MAX_BYTES)
    plain, averages = ([network for network in networks if network.is_average == flag] for flag in (False, True))
    shadows = next((wrapper for wrapper in states if wrapper.endswith(SHADOWS)), None) if plain else None
    if ema is None:  # score_sde samples from its moving average, whose list would lack any batch statistics.
        has_whole_list = bool(shadows) and not any(key.endswith("running_mean") for key in plain[0].tensors)
        ema = has_whole_list or any(key.startswith(FLAX_MARKER) for key in states.get(flax_files.AVERAGE, ()))
    if ema and shadows:
        taken = _with_shadows(path, _single_network(path, plain), shadows, states[shadows])
    else:
        taken = _single_network(path, averages if averages and (ema or not plain) else plain)
    if taken.is_average:
        return taken, f"jaxpure loaded the moving average of the weights, {taken.name}."
    if averages or shadows:
        average = averages[0].name if averages else repr(shadows)
        return (
            taken,
            f"jaxpure loaded the weights under {taken.name}. The file also holds their moving average, {average}. "
            "Give --ema or ema=True to load that instead.",
        )
    others = [network.name for network in plain if not network.equals(taken)]
    return (taken, f"jaxpure loaded the network {taken.name}, not {', '.join(others)}." if others else None)


def _normalisation(path: Path, buffers: list[tuple[str, np.ndarray]]) -> dict[str, tuple[float, ...]]:
    found: dict[str, tuple[float, ...]] = {}
    for key, buffer in buffers:
        statistic = "mean" if key.endswith(("mean", "mu")) else "std"
        values = tuple(float(str(value)) for value in buffer.astype(np.float32).ravel())  # 0.485, not 0.48500001
        if found.setdefault(statistic, values) != values:
            raise InputError(
                f"{path} has normalisation buffers with two different values of the {statistic}: {found[statistic]} "
                f"and {values}."
            )
    if len(found) == 1:
        raise InputError(
            f"{path} has the normalisation buffer {buffers[0][0]}, but a normalisation needs both a mean and a "
            "standard deviation."
        )
    return found


def read_weights(path: Path, ema: bool | None = None) -> Weights:
    """Read the weights that inference uses. `ema` says whether to load the moving average, if there is one."""
    states = reading.read_state_dicts(path)
    if any("first_stage_model." in key for state in states.values() for key in state):
        raise latent_model(path, "it holds an autoencoder, first_stage_model")
    network, remark = _choose_network(path, states, ema)
    named = [*network.beside.items(), *network.tensors.items()]
    buffers = [(key, value) for key, value in named if value.size in (1, 3) and STATISTIC.fullmatch(key)]
    no_weights = {key for key, _ in buffers} | {k for k, value in named if value.size == 1 and _COUNTER.fullmatch(k)}
    for key in network.beside:
        if key not in no_weights and not _UNUSED.fullmatch(key):
            raise InputError(
                f"{path} has a network under {network.name}, but also the tensor {key} outside it. jaxpure would have "
                "to ignore that tensor, which may change the model's outputs. If it is unused, save the network's "
                "own state dict."
            )
    tensors = {key: value for key, value in network.tensors.items() if key not in no_weights}
    refuse_oversized(path, 4 * sum(tensor.size for tensor in tensors.values()), reading.MAX_BYTES)
    for key, tensor in tensors.items():
        if tensor.dtype.kind == "c":
            raise InputError(f"The tensor {key} in {path} holds complex numbers, which are not supported.")
    tensors = {key: np.asarray(tensor, np.float32) for key, tensor in tensors.items()}
    return Weights(tensors, _normalisation(path, buffers), network.is_average, remark)
