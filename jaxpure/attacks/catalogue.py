"""Attacks by name. Each is a list of searches, run in turn on the images that are not broken yet."""

import enum
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxpure.attacks.apgd import APGD
from jaxpure.attacks.ascent import MomentumAscent
from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.bpda_eot import BPDAEOT
from jaxpure.attacks.defence import Draws
from jaxpure.attacks.diffhammer import DiffHammer
from jaxpure.attacks.fab import FAB
from jaxpure.attacks.gradients import GRADIENTS, RACED, View, coarsely_strided, gives_real_outputs, one_step
from jaxpure.attacks.losses import DLR_CLASSES, TARGETED_DLR_CLASSES, Loss
from jaxpure.attacks.low_frequency import LowFrequency
from jaxpure.attacks.pgd import PGD
from jaxpure.attacks.search import Search
from jaxpure.attacks.settings import AttackSettings, step_within
from jaxpure.attacks.sparse_apgd import SparseAPGD
from jaxpure.attacks.square import Square
from jaxpure.attacks.stadv import StAdv
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.names import name_in
from jaxpure.threats.base import ThreatModel
from jaxpure.threats.norms import USUAL_NORMS, threat_model

MOST_TARGETS = 9


class Order(enum.Enum):
    """How an attack runs its stages. Each has a procedure in `evaluation/procedures`."""

    LAST_ITERATE = enum.auto()
    RESTARTS = enum.auto()
    UNRATED_RESTARTS = enum.auto()
    WARM_STARTS = enum.auto()
    RACE = enum.auto()
    FUNCTION = enum.auto()
    FILE = enum.auto()


class Component(NamedTuple):
    """A search with its own options. The name fixes its noise, so it runs alike alone and in a suite."""

    name: str
    search: type[Search]
    options: Mapping[str, Any] = {}
    per_class: bool = False
    """Whether the search runs once toward each of the most likely wrong classes."""
    fewest_classes: int = 2
    """The fewest classes that the loss needs. With fewer, the search uses the plain margin."""
    iteration_factor: int = 1
    eot_factor: int = 1
    share: float | None = None
    """The component's share of the attack's iterations, if the components divide them. Otherwise it takes them all."""
    view: View | None = None
    """The component's own view of the defence, in place of the gradient mode's."""
    by_norm: Mapping[str, type[Search]] = {}
    """The searches that replace `search` under some norms."""

    @property
    def black_box(self) -> bool:
        """Whether the component takes no gradient."""
        return not self.search.gradient_passes


class Stage(NamedTuple):
    """A component with its search built. Its target is the wrong class of that `rank` at the clean image, from 0."""

    name: str
    search: Search
    rank: int
    view: View | None = None


class Attack(NamedTuple):
    """A row of `ATTACKS`. `iterations` and `eot` are its defaults."""

    summary: str
    components: tuple[Component, ...]
    iterations: int = 100
    eot: int = 20
    order: Order = Order.RESTARTS
    gradient: str | None = None
    """The gradient mode that the attack always takes, if it has one."""
    needs_deviation: bool = False
    for_random_defences: str | None = None
    """The attack to recommend in place of this one on a random defence."""
    without_chain: tuple[Component, ...] = ()
    """The components to use instead on a purifier that is no diffusion chain."""
    outside: UserAttack | AttackedFile | None = None
    """The user's function or the file that gives the attacked images, in place of components."""
    own_settings: Mapping[str, Any] = {}
    """The settings that the attack's name gives, as in pgd:eot=4. They replace the run's."""
    norms: tuple[str, ...] = ()
    """The norms that the attack is defined for, if not for all. An attack with a single norm implies it."""
    has_fixed_steps: bool = False
    """Whether the attack's steps stay the same at any budget."""

    @property
    def black_box(self) -> bool:
        """Whether none of the attack's components takes a gradient."""
        return bool(self.components) and all(component.black_box for component in self.components)

    def with_iterations(self, total: int, *, chain: bool) -> list[tuple[Component, int]]:
        """Pair each component with its iterations. If they have shares, the last takes the rest, and at least one."""
        components = self.components if chain else self.without_chain or self.components
        if not (shares := [component.share for component in components if component.share]):
            return [(component, total * component.iteration_factor) for component in components]
        shares_so_far = itertools.accumulate(shares)
        ends = [min(round(total * share), total - 1) for share in shares_so_far]
        counts = [end - start for start, end in itertools.pairwise([0, *ends, total])]
        return [(component, count) for component, count in zip(components, counts, strict=True) if count]

    def stages(
        self,
        settings: AttackSettings,
        classes: int,
        batch: int,
        *,
        random: bool,
        view: View = GRADIENTS["exact"].view,
        chain: bool = True,
        threat: ThreatModel | None = None,
    ) -> list[Stage]:
        """Build the stages for a defence that is `random` or not, and a diffusion `chain` or not.

        `view` is the gradient mode's. An image that is misclassified is finished only if the search saw the real
        outputs of a defence without noise. `threat` is by default that of the settings' smallest budget.
        """
        threat = threat or threat_model(settings.norm, settings.budget[0])
        draws, stages = settings.eot or self.eot, []
        for component, iterations in self.with_iterations(settings.iterations or self.iterations, chain=chain):
            kind = component.by_norm.get(threat.norm, component.search)
            search = kind(
                threat=threat,
                step_size=step_within(threat.budget, settings.step),
                iterations=iterations,
                classes=classes,
                draws=Draws.within(draws * component.eot_factor if random else 1, batch if kind.groups_draws else 1),
                random=random,
                stop_early=not random and gives_real_outputs(component.view or view),
                last_draw=settings.last_draw,
                targeted=settings.target is not None,
                **component.options,
            )
            targets = min(MOST_TARGETS, classes - 1) if component.per_class and not search.targeted else 1
            stages += [Stage(component.name, search, rank, component.view) for rank in range(targets)]
        return stages


_LP_NORMS = (*USUAL_NORMS, "l1")
_apgd = functools.partial(Component, search=APGD, by_norm={"l1": SparseAPGD})
_APGD_CE = _apgd("apgd-ce", options={"loss": Loss.CROSS_ENTROPY})
_APGD_DLR = _apgd("apgd-dlr", options={"loss": Loss.DLR}, fewest_classes=DLR_CLASSES)
_APGD_T = _apgd("apgd-t", options={"loss": Loss.TARGETED_DLR}, per_class=True, fewest_classes=TARGETED_DLR_CLASSES)
_FAB_T = Component("fab-t", FAB, per_class=True)
_DIFFATTACK_CE = _apgd("diffattack-ce", options={"loss": Loss.CROSS_ENTROPY, "deviation": True})
_DIFFATTACK_DLR = _apgd("diffattack-dlr", options={"loss": Loss.DLR, "deviation": True}, fewest_classes=DLR_CLASSES)
_DIFFHAMMER = (
    Component("diffhammer-margin", DiffHammer, {"loss": Loss.MARGIN}),
    Component("diffhammer-ce", DiffHammer, {"loss": Loss.CROSS_ENTROPY}),
    Component("diffhammer-dlr", DiffHammer, {"loss": Loss.DLR}, fewest_classes=DLR_CLASSES),
)
_diffhammer = functools.partial(Attack, iterations=50, eot=10, order=Order.UNRATED_RESTARTS, norms=USUAL_NORMS)
_ONE_STEP_STAGE = Component("one-step", MomentumAscent, {"step_factor": 2.0}, share=0.7, view=one_step, eot_factor=4)
_STRIDED_STAGE = Component("strided", MomentumAscent, {"step_factor": 2.0}, share=0.2, view=coarsely_strided)
_BPDA_STAGE = Component("bpda", MomentumAscent, {"step_factor": 2.0}, share=0.2, view=GRADIENTS["bpda"].view)
_EXACT_STAGE = Component("exact", MomentumAscent, {"step_factor": 1.0})

ATTACKS = {
    "auto": Attack(
        "Races the gradient modes on each image, and goes on with those that lower its real margin",
        (),
        iterations=200,
        order=Order.RACE,
        gradient=RACED,
    ),
    "staged": Attack(
        "Cheap gradients first, and exact ones for the images that still stand",
        (_ONE_STEP_STAGE, _STRIDED_STAGE, _EXACT_STAGE),
        iterations=200,
        gradient="exact",
        order=Order.WARM_STARTS,
        without_chain=(_BPDA_STAGE, _EXACT_STAGE),
    ),
    "pgd": Attack(
        "PGD on the cross-entropy, with EOT", (Component("pgd", PGD),), iterations=200, order=Order.LAST_ITERATE
    ),
    "pgd-sign": Attack(
        "The same, stepping by the gradient's signs under L2 and L1 too",
        (Component("pgd-sign", PGD, {"by_sign": True}),),
        iterations=200,
        order=Order.LAST_ITERATE,
        norms=_LP_NORMS,
    ),
    "bpda-eot": Attack(
        "BPDA on the mean logits, with verification",
        (Component("bpda-eot", BPDAEOT),),
        iterations=50,
        eot=15,
        order=Order.LAST_ITERATE,
        gradient="bpda",
    ),
    "apgd-ce": Attack("Auto-PGD on the cross-entropy", (_APGD_CE,), norms=_LP_NORMS),
    "apgd-dlr": Attack("Auto-PGD on the difference-of-logits ratio", (_APGD_DLR,), norms=_LP_NORMS),
    "apgd-t": Attack("Auto-PGD toward up to nine classes", (_APGD_T,), norms=_LP_NORMS),
    "fab-t": Attack("The boundary attack toward up to nine classes", (_FAB_T,), eot=1, norms=USUAL_NORMS),
    "square": Attack(
        "Black-box random search", (Component("square", Square),), iterations=5000, eot=1, norms=USUAL_NORMS
    ),
    "autoattack": Attack(
        "apgd-ce, apgd-t, fab-t and square",
        (_APGD_CE, _APGD_T, _FAB_T, Component("square", Square, iteration_factor=50)),
        eot=1,
        for_random_defences="autoattack-rand",
        norms=USUAL_NORMS,
    ),
    "autoattack-rand": Attack(
        "apgd-ce and apgd-dlr with EOT, for random defences", (_APGD_CE, _APGD_DLR), norms=_LP_NORMS
    ),
    "diffattack": Attack(
        "The same two, with a loss on the chain's states",
        (_DIFFATTACK_CE, _DIFFATTACK_DLR),
        needs_deviation=True,
        norms=_LP_NORMS,
    ),
    "diffhammer": _diffhammer(
        "Auto-PGD with many purifications forward and one backward, on three losses", _DIFFHAMMER
    ),
    "diffhammer-margin": _diffhammer("The first of those three runs alone", _DIFFHAMMER[:1]),
    "stadv": Attack(
        "A smooth warp, by Adam on its flow", (Component("stadv", StAdv),), order=Order.LAST_ITERATE, norms=("flow",)
    ),
    "low-frequency": Attack(
        "A perturbation and learned local filters, within a perceptual distance",
        (Component("low-frequency", LowFrequency),),
        eot=128,
        order=Order.LAST_ITERATE,
        norms=("lpips",),
        has_fixed_steps=True,
    ),
}

OUTSIDE = Attack("A function of the user's, or images that were attacked elsewhere", (), order=Order.FUNCTION)
"""The attack that stands for any name in a run's records that is not in `ATTACKS`."""


def attack_named(label: str) -> Attack:
    """The built-in attack that a label stands for, whatever its options, or else `OUTSIDE`."""
    return ATTACKS.get(name_in(label), OUTSIDE)
