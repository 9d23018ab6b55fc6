"""The folders that diffusers saves around a U-Net: a pipeline, and a training's `checkpoint-N` inside it."""

from pathlib import Path

from jaxpure.errors import InputError
from jaxpure.storage import files

UNET, AVERAGED_UNET = "unet", "unet_ema"
UNET_WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
LATENT_CHANNELS = 4
"""The number of channels in Stable Diffusion's latents. Images have one or three channels."""
_AUTOENCODERS = ("vae", "vqvae", "movq", "vqgan")


def pipeline_folders(weights: Path) -> list[Path]:
    """The folder of the weights, the one above it and, if that is a training's checkpoint, the training's folder."""
    own = weights.parent.resolve()
    above = own.parent
    is_checkpoint = above.name.startswith("checkpoint") or (above / "optimizer.bin").is_file()
    if is_checkpoint and own.name in (UNET, AVERAGED_UNET) and not (above / "scheduler").is_dir():
        return [own, above, above.parent]
    return [own, above]


def is_averaged_unet(weights: Path) -> bool:
    """Whether the weights are the moving average that a training saves beside its U-Net."""
    return weights.parent.resolve().name == AVERAGED_UNET


def average_beside(weights: Path) -> Path | None:
    """The weights in `unet_ema`, if these weights lie in the `unet` beside it."""
    own = weights.parent.resolve()
    if own.name != UNET or weights.name not in UNET_WEIGHTS:
        return None
    return next((path for name in UNET_WEIGHTS if (path := own.parent / AVERAGED_UNET / name).is_file()), None)


def latent_model(name: object, sign: str) -> InputError:
    """The error for a latent diffusion model. `sign` is the evidence that the model is one."""
    return InputError(
        f"{name} is a latent diffusion model: {sign}. Such a model denoises the latents of an autoencoder, and "
        "jaxpure supports only models that denoise pixels."
    )


def refuse_latent(name: object, folder: Path) -> None:
    """Raise an `InputError` if the pipeline has an autoencoder. A pipeline lists an absent part as [null, null]."""
    index = files.read_json(folder / "model_index.json") if (folder / "model_index.json").is_file() else {}
    for part, entry in index.items():
        kind = entry[-1] if isinstance(entry, list) and entry else None
        if isinstance(kind, str) and (part in _AUTOENCODERS or kind.startswith(("Autoencoder", "VQModel"))):
            raise latent_model(name, f"its pipeline has the autoencoder {part} ({kind})")
    for part in _AUTOENCODERS if (folder / UNET).is_dir() else ():
        if (folder / part / "config.json").is_file():
            raise latent_model(name, f"its folder has the autoencoder {part} beside the U-Net")
