"""The built-in attacks by name. Each is a list of searches, run in turn on the images that are not broken yet."""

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
from jaxpure.protocols import HasOneStep, HasSmoothed, Purify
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
    """One search of an attack, with its options. Its name fixes its noise, which is the same alone and in a suite."""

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
    """The component's share of the attack's iterations, if the components divide them. With None, it runs them all."""
    view: View | None = None
    """The component's own view of the defence, in place of the gradient mode's."""
    by_norm: Mapping[str, type[Search]] = {}
    """The searches that replace `search` under some norms."""

    @property
    def black_box(self) -> bool:
        """Whether the component works without gradients."""
        return not self.search.gradient_passes


class Stage(NamedTuple):
    """A component whose search is built. It targets the wrong class of that `rank` (from 0) at the clean image."""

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
    """The gradient mode that the attack always uses, if it has a fixed one."""
    needs_deviation: bool = False
    for_random_defences: str | None = None
    """The attack to recommend in place of this one on a random defence."""
    without_chain: tuple[Component, ...] = ()
    """The components to use instead on a purifier that is not a diffusion chain."""
    against_adam: tuple[Component, ...] = ()
    """The components to use instead on a purifier that runs Adam."""
    outside: UserAttack | AttackedFile | None = None
    """The user's function or the file that gives the attacked images, in place of components."""
    own_settings: Mapping[str, Any] = {}
    """The settings that are given with the attack's name, as in pgd:eot=4. They replace the run's settings."""
    norms: tuple[str, ...] = ()
    """The norms that the attack supports, or () for all. If there is only one, choosing the attack selects it."""
    has_fixed_steps: bool = False
    """Whether the attack's steps stay the same at any budget."""

    @property
    def black_box(self) -> bool:
        """Whether all of the attack's components work without gradients."""
        return bool(self.components) and all(component.black_box for component in self.components)

    def suited_to(self, purify: Purify) -> "Attack":
        """The attack with the components that it has for this kind of purifier."""
        if self.against_adam and isinstance(purify, HasSmoothed):
            return self._replace(components=self.against_adam)
        if self.without_chain and not isinstance(purify, HasOneStep):
            return self._replace(components=self.without_chain)
        return self

    def with_iterations(self, total: int) -> list[tuple[Component, int]]:
        """Pair each component with its iterations. With shares, the last component gets the rest, and at least one."""
        components = self.components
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
        threat: ThreatModel | None = None,
    ) -> list[Stage]:
        """Build the attack's stages. `random` says whether the defence is random.

        `view` is the gradient mode's view of the defence. A search stops early on a misclassified image only if it sees
        the real outputs of a deterministic defence. By default, `threat` has the smallest budget of the settings.
        """
        threat = threat or threat_model(settings.norm, settings.budget[0])
        draws, stages = settings.eot or self.eot, []
        for component, iterations in self.with_iterations(settings.iterations or self.iterations):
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
_SMOOTHED_STAGE = Component("smoothed", MomentumAscent, {"step_factor": 2.0}, view=GRADIENTS["smoothed"].view)

ATTACKS = {
    "auto": Attack(
        "Tries each gradient mode on each image, and continues with those that lower the real defence's margin most",
        (),
        iterations=200,
        order=Order.RACE,
        gradient=RACED,
    ),
    "staged": Attack(
        "Gradient ascent in stages: cheap approximate gradients first, then exact gradients on the surviving images",
        (_ONE_STEP_STAGE, _STRIDED_STAGE, _EXACT_STAGE),
        iterations=200,
        gradient="exact",
        order=Order.WARM_STARTS,
        without_chain=(_BPDA_STAGE, _EXACT_STAGE),
        against_adam=(_ONE_STEP_STAGE._replace(share=0.3), _SMOOTHED_STAGE),
    ),
    "pgd": Attack(
        "Projected gradient descent (PGD) on the cross-entropy, with EOT",
        (Component("pgd", PGD),),
        iterations=200,
        order=Order.LAST_ITERATE,
    ),
    "pgd-sign": Attack(
        "PGD on the cross-entropy with EOT, stepping along the gradient's sign under L2 and L1 as well as L∞",
        (Component("pgd-sign", PGD, {"by_sign": True}),),
        iterations=200,
        order=Order.LAST_ITERATE,
        norms=_LP_NORMS,
    ),
    "bpda-eot": Attack(
        "BPDA+EOT (Hill et al. 2021): attacks the mean logits of many purifications, and verifies each success",
        (Component("bpda-eot", BPDAEOT),),
        iterations=50,
        eot=15,
        order=Order.LAST_ITERATE,
        gradient="bpda",
    ),
    "apgd-ce": Attack("Auto-PGD on the cross-entropy loss", (_APGD_CE,), norms=_LP_NORMS),
    "apgd-dlr": Attack("Auto-PGD on the difference-of-logits-ratio (DLR) loss", (_APGD_DLR,), norms=_LP_NORMS),
    "apgd-t": Attack("Targeted Auto-PGD, run toward each of up to nine wrong classes", (_APGD_T,), norms=_LP_NORMS),
    "fab-t": Attack(
        "The targeted fast adaptive boundary attack (FAB), run toward each of up to nine wrong classes",
        (_FAB_T,),
        eot=1,
        norms=USUAL_NORMS,
    ),
    "square": Attack(
        "The Square attack: a black-box random search that needs no gradients",
        (Component("square", Square),),
        iterations=5000,
        eot=1,
        norms=USUAL_NORMS,
    ),
    "autoattack": Attack(
        "Standard AutoAttack, for deterministic defences: apgd-ce, apgd-t, fab-t and square in turn",
        (_APGD_CE, _APGD_T, _FAB_T, Component("square", Square, iteration_factor=50)),
        eot=1,
        for_random_defences="autoattack-rand",
        norms=USUAL_NORMS,
    ),
    "autoattack-rand": Attack(
        "AutoAttack for random defences: apgd-ce and apgd-dlr in turn, with EOT", (_APGD_CE, _APGD_DLR), norms=_LP_NORMS
    ),
    "diffattack": Attack(
        "DiffAttack (Kang et al. 2023): apgd-ce and apgd-dlr with an added loss on the diffusion chain's states",
        (_DIFFATTACK_CE, _DIFFATTACK_DLR),
        needs_deviation=True,
        norms=_LP_NORMS,
    ),
    "diffhammer": _diffhammer(
        "DiffHammer (Wang et al. 2024): Auto-PGD that purifies many times and backpropagates once per iteration, run "
        "on the margin, cross-entropy and DLR losses in turn",
        _DIFFHAMMER,
    ),
    "diffhammer-margin": _diffhammer("DiffHammer (Wang et al. 2024) on the margin loss only", _DIFFHAMMER[:1]),
    "stadv": Attack(
        "StAdv (Xiao et al. 2018): a smooth spatial warp of the image, optimised with Adam under the flow norm",
        (Component("stadv", StAdv),),
        order=Order.LAST_ITERATE,
        norms=("flow",),
    ),
    "low-frequency": Attack(
        "The low-frequency attack (Kassis et al. 2024): a perturbation and learned local filters, under LPIPS",
        (Component("low-frequency", LowFrequency),),
        eot=128,
        order=Order.LAST_ITERATE,
        norms=("lpips",),
        has_fixed_steps=True,
    ),
}

OUTSIDE = Attack("A user's attack function, or images that were attacked elsewhere", (), order=Order.FUNCTION)
"""The placeholder for any attack in a run's records whose name is not in `ATTACKS`."""


def attack_named(label: str) -> Attack:
    """Return the built-in attack that a label names, whatever its options, or `OUTSIDE` if there is none."""
    return ATTACKS.get(name_in(label), OUTSIDE)
