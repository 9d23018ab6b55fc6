"""The flags of studies and evaluations. Their values stay text, and are parsed as those of a study file are."""

import inspect
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

# Each flag: its value's name, and its help.
INPUTS = {
    "score": ("MODEL", "Name, checkpoint, converted folder or package.module:name. Default: ddpm-cifar10."),
    "data": ("DATA", "cifar10 (the default), cifar100, imagenet, an .npz file, a CIFAR archive or an image folder."),
    "images": ("N", "How many images. A larger number extends a run."),
    "offset": ("N", "The first image."),
    "subset_seed": ("N", "Take the images in the order of DiffPure's random subset."),
    "crop": ("N", "Scale the images and crop their centre to this size, as for ImageNet."),
    "image_size": ("N", "The size that the models were trained at, if not their family's."),
    "purifier": ("NAME", "As 'jaxpure list' shows, with options: gdmp:distance=ssim. Default: diffusion."),
    "horizons": ("LIST", "Steps of 1000 to start from, as 100,200."),
    "sampler": ("NAME", "euler (the paper's), diffpure, ddpm or ddim."),
    "stride": ("N", "Take fewer steps, each this long."),
    "seed": ("N", "Fixes all noise. Default: 0."),
    "precision": ("NAME", "auto (the default), float32, bfloat16 or float16."),
    "batch": ("N", "States that the network takes at once, on each device. Default: what fits."),
}
ATTACKED = {
    "classifier": ("MODEL", "As for --score. Default: cifar10-resnet56."),
    "mean": ("LIST", "The classifier's channel means, if not its family's."),
    "std": ("LIST", "The classifier's channel deviations, if not its family's."),
    "norm": ("NAME", "The attack's norm: linf (the default) or l2."),
    "budget": ("X", "The attack's radius on the 0 to 1 scale. Default: 8/255; for evaluate under l2, 0.5."),
    "iterations": ("N", "The attack's steps. Default: 20; for evaluate, each attack's own."),
}
PAIRED = {
    "coupling": ("LIST", "shared, independent or both (the default)."),
    "control_images": ("N", "Run the null control on the first N images. Default: 32."),
}
SECTIONS = {
    "injection": {
        "epsilons": ("LIST", "Lengths of the injected push. Default: 1e-4,3e-4,1e-3."),
        "positions": ("LIST", "Where to inject, as fractions q of the chain. Default: 0.1 to 0.9."),
        "method": ("NAME", "difference, or tangent for the limit ε → 0 under shared noise."),
        "check_images": ("N", "With tangents, also take differences on the first N images."),
    },
    "damping": {
        "alphas": ("LIST", "Damping factors a. Default: 0.5,0.7,0.9."),
        "steps": ("LIST", "Numbers K of damped steps. Default: 20,40,60,80."),
    },
    "sensitivity": {
        "probes": ("N", "Backward passes for the root-mean-square gain. Default: 2."),
        "worst_at": ("LIST", "Positions q for the worst direction, or none. Default: 0.1,0.5,0.9."),
        "lanczos": ("N", "Iterations toward the worst direction. Default: 8."),
    },
}
EVALUATION = {
    "attack": ("LIST", "As 'jaxpure list' shows. Default: pgd."),
    "gradient": ("LIST", "exact (the default), classifier, bpda, surrogate or adjoint."),
    "eot": ("N", "Draws of the purifier's noise in each gradient. Default: each attack's own."),
    "draws": ("N", "Draws that each image is scored on. Default: 10."),
    "step": ("X", "The step of PGD and BPDA. Default: a quarter of the budget."),
    "surrogate": ("N", "How many times longer the surrogate's steps are. Default: 5."),
    "last_draw": ("", "APGD takes loss and success from one draw, as AutoAttack does."),
    "weights": ("DIR", "The folder of 'jaxpure train', for a trained purifier."),
}
ALL = INPUTS | ATTACKED | PAIRED | {flag: v for flags in SECTIONS.values() for flag, v in flags.items()} | EVALUATION
_REPEATED = ("purifier", "attack", "gradient")


def study_key(flag: str) -> str:
    """The dotted setting of a study that a flag overrides."""
    sections = {**SECTIONS, "attack": ("norm", "budget", "iterations", "step")}
    return next((f"{name}.{flag}" for name, flags in sections.items() if flag in flags), flag)


def with_flags(names: Iterable[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show typer the named flags in place of a command's `**flags`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        for name in names:
            metavar, text = ALL[name]
            option = typer.Option(f"--{name.replace('_', '-')}", metavar=metavar or None, help=text)
            value = list[str] if name in _REPEATED else str if metavar else bool
            kind = Annotated[value | None, option]  # type: ignore[valid-type]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
