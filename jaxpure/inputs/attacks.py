"""Opening attacks: the built-in ones, the user's functions, and images that were attacked elsewhere."""

import inspect
from collections.abc import Collection, Iterable

from jaxpure.attacks.attacked_files import AttackedFile
from jaxpure.attacks.catalogue import ATTACKS, OUTSIDE, Attack, Order
from jaxpure.attacks.gradients import FROM_A_FILE
from jaxpure.attacks.settings import AttackSettings
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.data.dataset import Dataset
from jaxpure.errors import InputError, choose
from jaxpure.inputs.factories import keywords_for
from jaxpure.inputs.user_functions import import_object
from jaxpure.names import Named, name_in
from jaxpure.settings import declared
from jaxpure.threats.base import ThreatModel

_ARGUMENTS = ("logits", "keys", "x", "labels", "norm", "budget", "target")
_OPTIONS = ("iterations", "eot")


def _spelt(named: Named) -> Named:
    """Return a built-in attack under its canonical spelling, with its options checked."""
    spelt = Named.parse(choose("attack", named.name, ATTACKS))
    given = {choose(f"{spelt} option", key, _OPTIONS): value for key, value in named.options.items()}
    for key in (key for key in _OPTIONS if key in given):
        spelt = spelt.with_option(key, declared(AttackSettings)[key].read(given[key]))
    return spelt


def _built_in_attack(named: Named) -> Attack:
    return ATTACKS[named.name]._replace(own_settings={key: int(value) for key, value in named.options.items()})


def distinct_attacks(attacks: Iterable[Named]) -> tuple[Named, ...]:
    """Return the attacks without duplicates. Built-in attacks are spelt as in `ATTACKS`."""
    return tuple(dict.fromkeys(named if named.is_code else _spelt(named) for named in attacks))


def _user_attack(named: Named, target: int | None) -> Attack:
    function = import_object(named)
    keywords = keywords_for(named.name, function, named.options, _ARGUMENTS)
    keywords |= {} if target is None else {"target": target}
    try:
        inspect.signature(function).bind(*range(4), norm=None, budget=None, **keywords)
    except TypeError as error:
        call = f"attack(logits, keys, x, labels, *, {', '.join(['norm', 'budget', *keywords])})"
        raise InputError(f"The attack {named.name} cannot be called as {call}: {error}.") from None
    return OUTSIDE._replace(outside=UserAttack(named.name, function, keywords))


def attacks_by_label(attacks: Iterable[Named], attacked: Iterable[Named], target: int | None) -> dict[str, Attack]:
    """Open the attacks and the sources of attacked images, by label. The attacked images are not read yet.

    If there is a `target`, a user's attack must accept it as a keyword.
    """
    opened = {
        named.label: _user_attack(named, target) if named.is_code else _built_in_attack(named) for named in attacks
    }
    for named in attacked:
        if name_in(named.label) in ATTACKS or named.label in opened and opened[named.label].order is not Order.FILE:
            raise InputError(
                f"--attacked got {named}, which is the name of an attack. For a folder of that name, write ./{named}."
            )
        opened[named.label] = OUTSIDE._replace(order=Order.FILE, gradient=FROM_A_FILE)
    return opened


def open_attacks(
    attacks: Iterable[Named], attacked: Collection[Named], data: Dataset, target: int | None, threat: ThreatModel
) -> dict[str, Attack]:
    """Open the attacks as `attacks_by_label` does, and read the attacked images that belong to `data`."""
    opened = attacks_by_label(attacks, attacked, target)
    for named in attacked:
        opened[named.label] = opened[named.label]._replace(outside=AttackedFile.open(named, data, threat))
    return opened
