"""Attacking and scoring purifiers on a set of images, as per-image records."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array

from jaxpure.analysis.experiments import Records
from jaxpure.attacks.campaign import Campaign, Standing
from jaxpure.attacks.defence import GRADIENTS, Defence, Draws
from jaxpure.attacks.judge import Judge, Verdicts, run_defence
from jaxpure.attacks.losses import cross_entropy
from jaxpure.attacks.search import run_search
from jaxpure.attacks.suites import ATTACKS, Member, Protocol, members
from jaxpure.data.dataset import Dataset
from jaxpure.devices import Spread, padded_count, replicated
from jaxpure.diffusion.noise import Stream, image_keys, norms
from jaxpure.errors import InputError, choose
from jaxpure.protocols import Images, Keys, Logits, Purify, as_pytree
from jaxpure.purifiers.baselines import Identity
from jaxpure.purifiers.cost import modelled_ratio, network_calls, parameters

_log = logging.getLogger("jaxpure")
_DERIVATIVE_PASSES = 3
"""A network call that is differentiated runs forward, is recomputed, and runs backward."""


class Cell(NamedTuple):
    """One row of the result."""

    purifier: str
    attack: str
    gradient: str


class Cost(NamedTuple):
    """At most, per image: passes through the defence, and score-network evaluations."""

    passes: int
    evaluations: int


@functools.partial(Spread, in_axes=(None, 0, 0, 0), out_axes=0)
def _loss_gradient(defence: Defence, keys: Keys, x: Images, labels: Array) -> Images:
    return defence.gradient(keys, x, Draws(1, 1), lambda logits: cross_entropy(logits, labels)).mean


class Trial:
    """Every purifier under every attack and gradient mode that applies to it. `batch` is per device."""

    def __init__(
        self,
        purifiers: Mapping[str, Purify],
        logits: Logits,
        attacks: Sequence[str],
        gradients: Sequence[str],
        protocol: Protocol,
        batch: int,
        size: int,
    ) -> None:
        self.protocol, self.batch, self.shape = protocol, batch, (size, size, 3)
        logits = replicated(as_pytree(logits))
        self.defences = {name: Defence(replicated(as_pytree(purify)), logits) for name, purify in purifiers.items()}
        self._one = (image_keys(0, np.zeros(1, int)), jnp.full((1, *self.shape), 0.5, jnp.float32))
        self.classes = jax.eval_shape(lambda f, x: f(x), logits, self._one[1]).shape[-1]
        if self.classes < 2:
            raise InputError(
                "The classifier returns one value per image; it needs a logit for each of two or more classes."
            )
        attacks, gradients = (
            [choose("attack", a, ATTACKS) for a in attacks],
            [choose("gradient", g, GRADIENTS) for g in gradients],
        )
        asked = (Cell(p, a, "bpda" if a == "bpda-eot" else g) for p in purifiers for a in attacks for g in gradients)
        obstacles = {cell: self._obstacle(cell) for cell in asked}
        self.cells = [cell for cell, obstacle in obstacles.items() if not obstacle]
        if not self.cells:
            raise InputError(next(iter(obstacles.values()), "Give at least one purifier, attack and gradient mode."))
        for obstacle in dict.fromkeys(filter(None, obstacles.values())):
            _log.warning("Left out: %s", obstacle)
        self.random = {name: self._is_random(name) for name in purifiers}
        for cell in self.cells:
            self._check_derivative(cell)
        self._clean: dict[tuple[str, bytes], Verdicts] = {}

    def _obstacle(self, cell: Cell) -> str:
        purify = self.defences[cell.purifier].purify
        if cell.attack == "diffattack" and not (
            hasattr(purify, "with_deviation") and cell.gradient in ("exact", "surrogate")
        ):
            given = f"{cell.purifier} with {cell.gradient}"
            return f"diffattack needs a diffusion chain and the exact or surrogate gradient, not {given}."
        if cell.gradient in ("surrogate", "adjoint") and not (
            isinstance(purify, Identity) or hasattr(purify, cell.gradient)
        ):
            return f"The {cell.gradient} gradient needs a diffusion chain, which {cell.purifier} has not."
        return ""

    def _is_random(self, name: str) -> bool:
        """Our purifiers say so. A user's own is checked for its shape, and tried with several keys."""
        purify = self.defences[name].purify
        if hasattr(purify, "random"):
            return bool(purify.random)
        try:
            shape = getattr(jax.eval_shape(lambda f, *one: f(*one), purify, *self._one), "shape", None)
        except TypeError as error:
            raise InputError(
                f"{name} cannot be traced by JAX as purify(keys, x): {str(error).splitlines()[0]}"
            ) from None
        if shape != self._one[1].shape:
            raise InputError(
                f"{name} returns shape {shape} for one image; a purifier keeps the shape {self._one[1].shape}."
            )
        x, run = jax.random.uniform(jax.random.key(0), (4, *self.shape)), jax.jit(lambda f, keys, x: f(keys, x))
        first, *others = (run(purify, image_keys(seed, np.arange(4)), x) for seed in range(4))
        return not all(np.array_equal(first, other, equal_nan=True) for other in others)

    def _check_derivative(self, cell: Cell) -> None:
        purify = self.defences[cell.purifier].purify
        if cell.gradient == "exact" and cell.attack != "square" and not hasattr(purify, "random"):
            try:
                jax.eval_shape(jax.grad(lambda x: purify(self._one[0], x).sum()), self._one[1])
            except (ValueError, NotImplementedError) as error:
                cause = str(error).splitlines()[0]
                raise InputError(
                    f"JAX cannot differentiate {cell.purifier} ({cause}). Use the bpda gradient."
                ) from None

    def attacked_as(self, cell: Cell) -> Cell:
        """The attack whose images a cell scores. One on the classifier alone serves every purifier."""
        if isinstance(self.defences[cell.purifier].purify, Identity):
            return cell._replace(gradient="exact")
        return cell._replace(purifier="any") if cell.gradient == "classifier" else cell

    def _view(self, cell: Cell) -> Defence:
        return self.defences[cell.purifier].seen_by(self.attacked_as(cell).gradient, self.protocol.surrogate)

    def members(self, cell: Cell) -> list[Member]:
        """The cell's searches."""
        transfers = self.attacked_as(cell).gradient == "classifier"
        random = self.random[cell.purifier] and not transfers
        return members(cell.attack, self.protocol, self.classes, self.batch, random=random, transfers=transfers)

    def _judge(self, name: str, images: int, progress: Callable[[int], None], *, bare: bool = False) -> Judge:
        defence = self.defences[name].seen_by("classifier" if bare else "exact", 1)
        draws = self.protocol.draws if self.random[name] and not bare else 1
        return Judge(
            defence, self.protocol.seed, draws, min(self.batch * jax.local_device_count(), images * draws), progress
        )

    def campaign(self, cell: Cell, data: Dataset, **hooks: Any) -> Campaign:
        """The cell's attack on these images. Candidates are chosen on the real defence, unless it is not adaptive."""
        bare = cell.gradient == "classifier"
        judge = (
            self._judge(cell.purifier, len(data), lambda _: None, bare=bare) if ATTACKS[cell.attack].selects else None
        )
        common = (self._view(cell), self.members(cell), judge, self.protocol.seed, self.batch)
        return Campaign(*common, data.ids, data.floats(), data.require_labels(), **hooks)

    def _attack_calls(self, cell: Cell, spent: Mapping[str, Any], *, score_only: bool) -> float:
        view, real = self._view(cell), self.defences[cell.purifier].purify
        seen = network_calls(view.purify, score_only=score_only)
        chosen = (
            0 if cell.gradient == "classifier" else spent["selections"] * network_calls(real, score_only=score_only)
        )
        return float(
            seen * (spent["gradients"] * (1 if view.bpda else _DERIVATIVE_PASSES) + spent["forwards"]) + chosen
        )

    def most(self, cell: Cell) -> Cost:
        """The cost of an image that no search breaks, verification and the choice of candidates aside."""
        searches, draws = [member.search for member in self.members(cell)], self._judge(cell.purifier, 1, print).draws
        ticks = [(search.last_seen + 1) * search.draws.count for search in searches]
        spent = {
            kind: sum(n * getattr(s, kind) for n, s in zip(ticks, searches, strict=True))
            for kind in ("gradients", "forwards")
        }
        scoring = draws * network_calls(self.defences[cell.purifier].purify, score_only=True)
        return Cost(
            sum(ticks) + draws, int(self._attack_calls(cell, spent | {"selections": 0}, score_only=True) + scoring)
        )

    def rehearse(self, cell: Cell, data: Dataset) -> tuple[float, int]:
        """Time one tick of each kind of search, and the scoring. Returns the most seconds per image, and bytes."""
        campaign, judge = self.campaign(cell, data), self._judge(cell.purifier, len(data), print)
        rows = np.arange(judge.width) % len(data)
        scoring = (judge.defence, image_keys(0, rows), data[rows].floats())
        seconds, memory = judge.draws * run_defence.timed(*scoring)[1] / judge.width, run_defence.memory(*scoring)
        per_tick: dict[type, float] = {}
        for member in campaign.members:
            if (kind := type(member.search)) not in per_tick:
                rows = np.arange(campaign.widest(member)) % len(data)
                tick = (campaign.view, member.search, np.int32(1), campaign.first_state(member, rows, campaign.labels))
                per_tick[kind], memory = run_search.timed(*tick)[1] / len(rows), max(memory, run_search.memory(*tick))
            seconds += per_tick[kind] * (member.search.last_seen + 1)
        return seconds, memory

    def score(
        self, cell: Cell, data: Dataset, standing: Standing, progress: Callable[[int], None]
    ) -> tuple[Records, int]:
        """The records of a finished attack, and the score-network evaluations that it and its scoring took."""
        judge, searches, x = self._judge(cell.purifier, len(data), progress), self.members(cell), data.floats()
        purify, search, images = judge.defence.purify, searches[0].search, standing["images"]
        robust = judge(data.ids, images, Stream.SCORING)
        purifications, key = robust.purifications, (cell.purifier, data.ids.tobytes())
        if key not in self._clean:
            self._clean = {key: dataclasses.replace(judge, progress=lambda _: None)(data.ids, x, Stream.SCORING)}
            purifications *= 2
        clean, names = self._clean[key], np.array([*(member.name for member in searches), ""])
        settings = {
            "norm": search.ball.norm,
            "budget": search.ball.budget,
            "iterations": search.iterations,
            "eot": search.draws.count,
        }
        per_image = {
            "image": data.ids,
            "label": data.labels,
            "clean": list(clean.logits.argmax(-1).T),
            "robust": list(robust.logits.argmax(-1).T),
            "distance": np.asarray(search.ball.length(images - x)),
            "broken_by": names[standing["broken_by"]],
            "gradients": standing["ticks"],
            "zero_gradients": standing["zero"],
            "not_finite_gradients": standing["not_finite"],
            "outside": clean.outside | robust.outside,
            "probabilities": ((clean.logits >= 0).all(-1) & np.isclose(clean.logits.sum(-1), 1, atol=1e-3)).all(0),
        }
        facts = {"draws": self.protocol.draws, "random": self.random[cell.purifier], "classes": self.classes}
        starts = np.cumsum([0] + [member.search.last_seen + 1 for member in searches])
        iterations = np.concatenate([start + m.search.curve_at for start, m in zip(starts, searches, strict=False)])
        adaptive = cell.gradient != "classifier"
        ratio = modelled_ratio(getattr(purify, "uses", []), parameters(judge.defence.classify), search.draws.count)
        cost = {
            "images": len(data),
            "attack_seconds": float(standing["seconds"]),
            "defence_seconds": robust.seconds / robust.purifications * len(data),
            "attack_calls": self._attack_calls(cell, standing, score_only=False),
            "defence_calls": network_calls(purify, score_only=False) * len(data),
            "classifier_calls": float(2 * standing["gradients"] + standing["forwards"] + standing["selections"]),
            "modelled_ratio": ratio * standing["ticks"].sum() if adaptive and standing["ticks"].any() else math.nan,
        }
        records = {
            "evaluate": pd.DataFrame(cell._asdict() | settings | facts | per_image),
            "evaluate_curve": pd.DataFrame(
                cell._asdict() | {"iteration": iterations, "right": standing["curve"], "images": len(data)}
            ),
            "evaluate_cost": pd.DataFrame([cell._asdict() | cost]),
        }
        evaluations = self._attack_calls(cell, standing, score_only=True) + purifications * network_calls(
            purify, score_only=True
        )
        if self.attacked_as(cell).gradient == "adjoint":
            records["evaluate_adjoint"] = self._adjoint_error(cell, data[: self.batch])
            evaluations += (
                2 * _DERIVATIVE_PASSES * padded_count(len(data[: self.batch])) * network_calls(purify, score_only=True)
            )
        return records, int(evaluations)

    def _adjoint_error(self, cell: Cell, data: Dataset) -> pd.DataFrame:
        """Against the exact gradient of the cross-entropy, at the clean images and under the same noise."""
        inputs = (image_keys(self.protocol.seed, data.ids), data.floats(), data.labels)
        exact, adjoint = (_loss_gradient(view, *inputs) for view in (self.defences[cell.purifier], self._view(cell)))
        errors = {
            "error": norms(adjoint - exact) / norms(exact),
            "same_sign": (np.sign(adjoint) == np.sign(exact)).mean((1, 2, 3)),
        }
        return pd.DataFrame(cell._asdict() | {"image": data.ids} | jax.device_get(errors))
