"""Which of an evaluation's settings have no effect, and which depart from their methods' defaults."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxpure.attacks.catalogue import ATTACKS
from jaxpure.attacks.settings import AttackSettings, step_within
from jaxpure.evaluation import papers
from jaxpure.evaluation.call_cap import can_be_capped
from jaxpure.evaluation.plan import AttackPlan
from jaxpure.evaluation.settings import PROTOCOL_VERSIONS, STANDARD, EvaluationOptions, EvaluationSettings
from jaxpure.inputs.unused import taken_by_none
from jaxpure.names import name_in, options_in, without_option
from jaxpure.purifiers.catalogue import PURIFIERS
from jaxpure.purifiers.options import PurifierOptions
from jaxpure.runs.older_formats import protocol_options_as_begun
from jaxpure.settings import as_text, declared, same_value

_FLAGS = {"horizon": "horizons", "sampler": "sampler", "stride": "stride"}


def perhaps_unused(settings: EvaluationSettings) -> list[str]:
    """The attacks' settings that `unused_in` may name, once the defence has been loaded and tried."""
    is_all_built_in = not settings.attacked and not any(attack.is_code or attack.options for attack in settings.attack)
    of_some_attacks = ["step", "eot", "max_calls", "last_draw", "surrogate", "draws", "ensemble"]
    return [*of_some_attacks, *([] if is_all_built_in else ["iterations"])]


def unused_in(settings: EvaluationSettings, purifiers: list[PurifierOptions], plans: list[AttackPlan]) -> set[str]:
    """The names of the purifiers' and the attacks' settings that have no effect in this evaluation."""
    of_searches = {
        name
        for plan in plans
        for stage in plan.stages
        for name in stage.search.used_settings
        if name not in plan.attack.own_settings
    }
    is_used = {name: name in of_searches for name in ("step", "eot", "last_draw", "iterations")} | {
        "gradient": any(plan.attack.gradient is None for plan in plans),
        "surrogate": any(
            plan.attacked_as.gradient == "surrogate" and not getattr(plan.defence.purify, "merges_rounds", False)
            for plan in plans
        ),
        "attack": bool(settings.attack),
        "max_calls": any(map(can_be_capped, plans)),
        "draws": any(plan.random for plan in plans),
        "ensemble": any(plan.tried.random for plan in plans),
    }
    unused = {_FLAGS.get(name, name) for name in taken_by_none(purifiers, settings.purifier_defaults)}
    return unused | {name for name, used in is_used.items() if not used}


def _purifier_departures(
    settings: Mapping[str, Any], inputs: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield (label, option, value, default) for each option of a built-in purifier that is not at its default."""
    for key, identity in inputs.items():
        if key.startswith("purifier ") and (kind := PURIFIERS.get(identity.get("method", ""))):
            # A variant has published defaults of its own.
            variant = {name: identity[name] for name in ("distance", "form") if name in identity}
            variant |= {"rounds": identity["rounds"]} if isinstance(identity.get("rounds"), str) else {}
            defaults = kind(**papers.stated_options(settings, identity["method"]) | variant)
            for option in declared(kind):
                default = getattr(defaults, option)
                if identity.get(option, default) != default:
                    yield key.removeprefix("purifier "), option, identity[option], default


def purifier_remarks(
    settings: Mapping[str, Any], inputs: Mapping[str, Mapping[str, Any]], purifiers: Iterable[str]
) -> list[str]:
    """A sentence for each of those purifiers that departs from its defaults in a way that its name does not show.

    `protocol_remark` describes the purifiers that the protocol covers.
    """
    hidden: dict[str, list[str]] = {label: [] for label in purifiers}
    for label, option, value, default in _purifier_departures(settings, inputs):
        is_stated = papers.stated_options(settings, inputs[f"purifier {label}"]["method"])
        if label in hidden and option not in options_in(label) and not is_stated:
            hidden[label].append(f"{option} {as_text(value)} (default {as_text(default)})")
    by_method = ((without_option(label, "horizon"), ", ".join(found)) for label, found in hidden.items() if found)
    return [
        f"The purifier {name} differs from its method's defaults: {found}." for name, found in dict.fromkeys(by_method)
    ]


def protocol_remark(description: Mapping[str, Any]) -> list[str]:
    """Sentences on a run's protocol, if it has one."""
    settings, unused = description["settings"], description.get("unused", {})
    if not settings.get("protocol"):
        return []
    found = {
        key: value for key, value in papers.departures(settings, description["inputs"]).items() if key not in unused
    }
    found |= dict(papers.option_departures(settings, description["inputs"]))
    listed = "; ".join(f"{key} (protocol: {value})" for key, value in found.items())
    version = f", version {settings['protocol_version']}" * (settings["protocol"] == STANDARD)
    follows = f"The run follows the {settings['protocol']} protocol{version}"
    remarks = [f"{follows}, except in these settings: {listed}." if found else f"{follows}."]
    if settings["protocol_version"] != PROTOCOL_VERSIONS[settings["protocol"]]:
        remarks.append("The run was started by an earlier release of jaxpure, and keeps its images and settings.")
    return remarks


def _options_given(settings: Mapping[str, Any], inputs: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """Yield each of the run's methods for which its protocol sets options, with those options."""
    for method in dict.fromkeys(identity.get("method") for identity in inputs.values()):
        if options := protocol_options_as_begun(papers.stated_options(settings, method), settings, method):
            yield f"{method} " + ", ".join(f"{key} {str(value).lower()}" for key, value in options.items())


def departures(settings: Mapping[str, Any], inputs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """A remark for each setting of a run's latest command that departs from a default or from the protocol."""
    found: dict[str, list[str]] = {}
    for label, option, value, default in _purifier_departures(settings, inputs):
        if any(text == label or text.startswith(f"{name_in(label)}=") for text in settings["purifier"]):
            flag, method = _FLAGS.get(option, ""), inputs[f"purifier {label}"]["method"]
            offered = (settings["horizons"] or ()) if option == "horizon" else [settings.get(flag)]
            if flag and any(same_value(value, each) for each in offered):
                found.setdefault(flag, []).append(f"{as_text(default)} for {method}")
            else:
                found.setdefault("purifier", []).append(f"{option} {as_text(default)} for {method}")
    for key in ("iterations", "eot"):
        own = {name: getattr(ATTACKS[name], key) for name in settings["attack"] if name in ATTACKS}
        found[key] = [f"{value} for {name}" for name, value in own.items() if settings[key] not in (None, value)]
    usual = {
        "budget": AttackSettings(norm=settings["norm"]).budget,
        "step": [step_within(budget, None) for budget in settings["budget"]],
    }
    usual |= {key: getattr(EvaluationOptions, key) for key in ("draws", "surrogate", "max_calls")}
    found |= {
        key: [as_text(value)]
        for key, value in usual.items()
        if settings[key] is not None and not same_value(settings[key], value)
    }
    marks = {key: f"* default: {', '.join(dict.fromkeys(values))}" for key, values in found.items() if values}
    stated = papers.stated_settings(settings)
    marks = {key: mark for key, mark in marks.items() if key not in stated}
    marks |= {key: f"* protocol: {value}" for key, value in papers.departures(settings, inputs).items()}
    if given := list(_options_given(settings, inputs)):
        marks["protocol"] = f"sets {'; '.join(given)}"
    if settings.get("protocol_version") != (latest := PROTOCOL_VERSIONS.get(settings.get("protocol", ""))):
        marks["protocol_version"] = f"* protocol: {latest}"
    if settings.get("scoring") == "worst":
        marks["scoring"] = "; ".join(filter(None, (marks.get("scoring"), "worst means all-samples scoring")))
    return marks
