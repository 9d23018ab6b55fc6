"""The command that repeats one row of an evaluation."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from jaxpure.evaluation import standard
from jaxpure.evaluation.settings import STANDARD, EvaluationSettings
from jaxpure.names import AN_OBJECT, Named, is_import_path, name_in
from jaxpure.purifiers.catalogue import options_of
from jaxpure.report.joining.models import StoredModel
from jaxpure.settings import as_text, declared, number, same_value

_FROM_FLAGS = tuple(EvaluationSettings().purifier_defaults)
_NO_FLAGS = {"protocol", "adopt", "purifier", "horizons", *_FROM_FLAGS}


def _typed(value: Any) -> str:
    """A value as it is typed after a flag, without losing a digit."""
    if isinstance(value, list | tuple):
        return ",".join(map(_typed, value))
    return repr(value) if isinstance(value, float) and number("", as_text(value)) != value else as_text(value)


def _with_label(model: StoredModel, source: str) -> str:
    label = name_in(model.name)
    return f"{label}={source}" if model.has_label and not re.search("[,:=]", label) else source


def _purifier(model: StoredModel) -> str:
    """The purifier with the options that flags gave it, since the folder's latest flags may differ."""
    written, own = Named.parse(model.source), model.options
    if model.method is None and not is_import_path(written.name):
        return _with_label(model, AN_OBJECT)
    if model.method:
        own |= {"weights": model.run.settings["weights"]} if "sha256" in model.identity else {}
        usual = options_of(written).values
        own = {key: value for key, value in own.items() if not same_value(value, usual.get(key))}
    flagged = (f"{key}={own[key]}" for key in _FROM_FLAGS if key in own and key not in written.options)
    return _with_label(model, ":".join([model.source, *flagged]))


def _flags(settings: Mapping[str, Any], left_out: set[str]) -> Iterator[str]:
    stated = standard.stated_settings(settings)
    for key, setting in declared(EvaluationSettings).items():
        value, flag = settings.get(key), key.replace("_", "-")
        if key in left_out or value in (None, []) or same_value(value, stated.get(key, setting.default)):
            continue
        if setting.kind is bool:
            yield from [f"--{flag}"] if value else [f"--no-{flag}"] * (setting.default is None)
        elif setting.declaration.repeatable:
            yield from (word for item in value for word in (f"--{flag}", item))
        else:
            yield from (f"--{flag}", _typed(value))


def repeating_command(settings: Mapping[str, Any], purifier: StoredModel) -> str:
    """The command for the purifier's row, given that row's own settings. An object is shown in angle brackets."""
    classifier = StoredModel.classifier_of(purifier.run)
    left_out = _NO_FLAGS if purifier.score else _NO_FLAGS | {"score"}
    own = {**settings, "classifier": _with_label(classifier, classifier.source)}
    words = ["jaxpure", "evaluate", "--protocol", STANDARD, "--purifier", _purifier(purifier), *_flags(own, left_out)]
    return shlex.join(words)
