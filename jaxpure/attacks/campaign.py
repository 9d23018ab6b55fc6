"""One named attack on one set of images: its searches in turn, and the choice among their candidates."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxpure.attacks.defence import Defence
from jaxpure.attacks.judge import Judge
from jaxpure.attacks.search import State, first_state, run_search
from jaxpure.attacks.suites import Member
from jaxpure.devices import padded_count
from jaxpure.diffusion.noise import Stream, addressed, image_keys
from jaxpure.purifiers.baselines import Identity

Standing = dict[str, np.ndarray]
"""All that a campaign has found and spent so far. `images` is the result once `member` is past the last one."""

_SEARCH = "search."
_NARROWING = 4


def _width(live: int, widest: int) -> int:
    """Of a few batch sizes, the one for so many images. Only where the device is not full is padding free."""
    widths = [widest]
    while widths[-1] > jax.local_device_count():
        widths.append(padded_count(max(1, widths[-1] // _NARROWING)))
    if jax.default_backend() == "cpu":
        return next((width for width in widths if width <= live), widths[-1])
    return next((width for width in reversed(widths) if width >= live), widest)


@dataclasses.dataclass(frozen=True)
class Campaign:
    """`members` attack `view`. A `judge`, if there is one, keeps each image's best candidate and drops broken images.

    `progress` is told of passes through the defence, those that were saved included. `keep` may store the standing.
    """

    view: Defence
    members: Sequence[Member]
    judge: Judge | None
    seed: int
    batch: int
    ids: Int[np.ndarray, " batch"]
    x: Float[np.ndarray, "batch h w c"]
    labels: Int[np.ndarray, " batch"]
    progress: Callable[[int], None] = lambda passes: None
    keep: Callable[[Standing], None] = lambda standing: None

    def run(self, standing: Standing | None = None) -> Standing:
        """Go on from a stored standing, or else from the clean images."""
        standing = standing or self._opening()
        while standing["member"] < len(self.members):
            member, rows = self.members[int(standing["member"])], np.flatnonzero(standing["right"] > 0)
            curve = np.zeros((len(self.ids), len(member.search.curve_at)))
            if len(rows):
                state = self._search(standing, member, rows)
                earlier = standing["right"][rows, None] if standing["member"] else 1
                curve[rows] = np.minimum(state["curve"], earlier)
                self._choose(standing, member, state, rows)
            standing["curve"] = np.concatenate([standing["curve"], curve.sum(0)])
            standing["member"] = standing["member"] + 1
            self.keep(standing)
        return standing

    def _opening(self) -> Standing:
        count = len(self.ids)
        standing: Standing = {name: np.zeros(()) for name in ("seconds", "gradients", "forwards", "selections")}
        standing |= {name: np.zeros(count, np.int64) for name in ("ticks", "zero", "not_finite")}
        standing |= {"images": self.x.copy(), "labels": self.labels, "ids": self.ids, "member": np.zeros((), int)}
        standing |= {"right": np.ones(count), "broken_by": np.full(count, -1), "curve": np.zeros(0)}
        if self.judge:
            standing["right"], standing["lead"], others = self._judged(standing, np.arange(count), self.x)
            standing["targets"] = np.argsort(-others, axis=1, kind="stable")[:, : max(m.rank for m in self.members) + 1]
        return standing

    def _judged(self, standing: Standing, rows: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, ...]:
        """The share of draws that are right, the wrong classes' mean lead, and their mean logits."""
        assert self.judge
        verdicts, labels = self.judge(self.ids[rows], images, Stream.SELECTION), self.labels[rows]
        standing["selections"] = standing["selections"] + verdicts.purifications
        standing["seconds"] = standing["seconds"] + verdicts.seconds
        own = np.arange(verdicts.logits.shape[-1]) == labels[:, None]
        others = np.where(own, -np.inf, verdicts.logits)
        lead = others.max(-1) - (verdicts.logits * own).sum(-1)
        return (verdicts.logits.argmax(-1) == labels).mean(0), lead.mean(0), others.mean(0)

    def first_state(self, member: Member, rows: np.ndarray, targets: np.ndarray) -> State:
        """A search's keys follow from its name, so it runs alike alone and in a suite."""
        address = zlib.crc32(f"{member.name} {member.rank}".encode()) >> 1
        keys = addressed(image_keys(self.seed, self.ids), Stream.ATTACK, address)
        state = first_state(member.search, keys, self.x, self.labels, targets.astype(np.int32))
        return {name: np.asarray(value)[rows] for name, value in state.items()}

    def widest(self, member: Member) -> int:
        """The most images whose draws fit a batch."""
        return padded_count(
            min(max(1, self.batch // member.search.draws.group) * jax.local_device_count(), len(self.ids))
        )

    def _search(self, standing: Standing, member: Member, rows: np.ndarray) -> State:
        search = member.search
        if _SEARCH + "tick" not in standing:
            targets = standing["targets"][:, member.rank] if self.judge else self.labels
            standing |= {_SEARCH + name: value for name, value in self.first_state(member, rows, targets).items()}
        state = {name.removeprefix(_SEARCH): value for name, value in standing.items() if name.startswith(_SEARCH)}
        # A tick of the bare classifier is so short that returning to the host after each would show.
        ticks = np.int32(10 if isinstance(self.view.purify, Identity) else 1)
        while len(live := np.flatnonzero(~state["finished"])):
            width = _width(len(live), self.widest(member))
            # The least advanced go first, so that all finish together and few ticks run on a narrow batch.
            chosen = live[np.argsort(state["tick"][live], kind="stable")[:width]]
            lanes = chosen[np.arange(width).clip(max=len(chosen) - 1)]
            before = {name: value[lanes] for name, value in state.items()}
            after, seconds = run_search.timed(self.view, search, ticks, before)
            for name, value in after.items():
                state[name][chosen] = value[: len(chosen)]
            taken = (after["tick"] - before["tick"]) * search.draws.count
            standing["gradients"] = standing["gradients"] + taken.sum() * search.gradients
            standing["forwards"] = standing["forwards"] + taken.sum() * search.forwards
            standing["seconds"] = standing["seconds"] + seconds
            self.progress(int(taken[: len(chosen)].sum()))
            self.keep(standing)
        for name in state:
            del standing[_SEARCH + name]
        standing["ticks"][rows] += state["tick"] * search.gradients
        for name in ("zero", "not_finite"):
            standing[name][rows] += state[name]
        return state

    def _choose(self, standing: Standing, member: Member, state: State, rows: np.ndarray) -> None:
        clean = self.x[rows]
        tried = [clean]
        for candidate in member.search.candidates(state):
            # Whatever a search returns, only a finite image within the budget and the pixel range is scored.
            images = np.asarray(
                member.search.ball.project(jnp.asarray(clean), jnp.where(np.isfinite(candidate), candidate, clean))
            )
            new = np.flatnonzero(np.all([(images != earlier).any((1, 2, 3)) for earlier in tried], axis=0))
            tried.append(images)
            if not self.judge:
                standing["images"][rows] = images
            elif len(new):
                right, lead, _ = self._judged(standing, rows[new], images[new])
                held_right, held_lead = standing["right"][rows[new]], standing["lead"][rows[new]]
                better = (right < held_right) | ((right == held_right) & (lead > held_lead))
                for name, values in (("images", images[new]), ("right", right), ("lead", lead)):
                    standing[name][rows[new[better]]] = values[better]
        standing["broken_by"][rows[standing["right"][rows] == 0]] = standing["member"]
