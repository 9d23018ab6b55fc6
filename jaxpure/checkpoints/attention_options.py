"""How a score model's attention is split into heads, which cannot be inferred from the shapes of its weights."""

from collections.abc import Collection
from typing import Any

from jaxpure.checkpoints.foreign import reconfigured
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.settings import ATTENTION_ORDERS, Overrides
from jaxpure.errors import InputError
from jaxpure.models.adm import ADM
from jaxpure.models.blocks import Attention
from jaxpure.models.ddpm import DDPM

_USUAL_IN_ADM = [("head_width", 64), ("heads", 4), ("heads", 1), ("head_width", 32), ("heads", 8), ("head_width", 16)]
_USUAL_IN_DIFFUSERS = [("head_width", 8), ("heads", 1), ("head_width", 64), ("head_width", 32)]


def _heads_by_width(model: Model) -> dict[int, int]:
    """The number of heads in the model's attention layers, for each of their widths in rising order."""
    layers = [block for block in model.network.blocks if isinstance(block, Attention)]
    return dict(sorted((layer.out.kernel.shape[-1], layer.heads) for layer in layers))


def _head_fields(model: Model, heads: int | None, head_width: int | None) -> dict[str, Any]:
    """The fields of the model's configuration that give that number or width of heads."""
    widths = list(_heads_by_width(model))
    flag = f"--heads {heads}" if heads else f"--head-width {head_width}"
    layers = f"the attention layers of {model.source}, which have {' and '.join(map(str, widths)) or 'no'} channels"
    if not widths or any(width % (heads or head_width or 1) for width in widths):
        raise InputError(
            f"{flag} does not fit {layers}. The value must divide the number of channels in every attention layer."
        )
    if isinstance(model.network, ADM):
        return {"head_width": head_width, "heads": heads or type(model.network.config).heads}
    if heads and heads > 1:
        if len(widths) > 1:
            raise InputError(
                f"{flag} does not fit {layers}, because all heads of this model must have the same width. Give "
                "--head-width instead."
            )
        head_width = widths[0] // heads
    return {"head_width": head_width}


def refuse_heads_with_width(heads: int | None, head_width: int | None) -> None:
    """Raise an `InputError` if both the number of heads and the head width are given."""
    if heads and head_width:
        raise InputError(
            "Give either --heads or --head-width, not both. A model fixes either the number of its attention heads "
            "or the number of channels per head."
        )


def with_attention(model: Model, order: str | None, heads: int | None, head_width: int | None) -> Model:
    """The score model with the given attention order and heads. An argument that is None keeps the model's value.

    The given model is unchanged, and shares with the result all arrays that are not reordered.
    """
    given = Overrides(attention_order=order, heads=heads, head_width=head_width)
    name, fields, known = f"{model.source} ({model.architecture})", {}, []
    refuse_heads_with_width(given.heads, given.head_width)
    if given.attention_order:
        if not isinstance(model.network, ADM):
            raise InputError(
                f"--attention-order cannot be set on {name}, because only the U-Nets of guided-diffusion and "
                "improved-diffusion have a choice of attention order. Leave out the flag."
            )
        fields["attention_order"] = given.attention_order
        known.append("attention_order")
    if given.heads or given.head_width:
        if not isinstance(model.network, ADM | DDPM):
            raise InputError(
                f"--heads and --head-width cannot be set on {name}, because its architecture has a fixed number of "
                "attention heads. Leave out these flags."
            )
        fields |= _head_fields(model, given.heads, given.head_width)
        known.append("heads")
    return reconfigured(model, **fields).with_known(*known)


def _usual_overrides(model: Model) -> list[dict[str, Any]]:
    config = model.network.config
    if isinstance(model.network, ADM):
        # The model's own heads in the other order are an alternative, even if they are unusual.
        own = ("head_width", config.head_width) if config.head_width else ("heads", config.heads)
        pairs = (own, *_USUAL_IN_ADM)
        return [{"attention_order": order, key: value} for key, value in pairs for order in ATTENTION_ORDERS]
    # "groups" is assumed exactly when no config.json was found, and remains assumed when the user gives the heads.
    if isinstance(model.network, DDPM) and {"heads", "groups"} & set(model.assumed):
        return [{key: value} for key, value in _USUAL_IN_DIFFUSERS]
    return []


def _computation(order: str | None, heads: Collection[int]) -> tuple[str | None, tuple[int, ...]]:
    """The settings that determine the function that attention computes. With one head, the two orders are equal."""
    return order if any(count > 1 for count in heads) else None, tuple(heads)


def usual_attention(model: Model) -> list[dict[str, Any]]:
    """The overrides for the common alternatives to the model's attention settings, the most common first.

    Each alternative fits the widths of the model's attention layers, and computes a function that differs from the
    model's and from those of the other alternatives.
    """
    if not (usual := _usual_overrides(model)):
        return []
    own = _heads_by_width(model)
    seen, alternatives = {_computation(getattr(model.network.config, "attention_order", None), own.values())}, []
    for overrides in usual:
        if any(width % (overrides.get("heads") or overrides["head_width"]) for width in own):
            continue
        heads = [overrides.get("heads") or width // overrides["head_width"] for width in own]
        if (computation := _computation(overrides.get("attention_order"), heads)) not in seen:
            seen.add(computation)
            alternatives.append(overrides)
    return alternatives
