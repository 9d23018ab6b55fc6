"""Testing on the images the settings that a score model's file does not record: schedule, prediction and attention.

A "reading" is one way to call the network. Readings are compared by the mean squared error of the noise that they
predict, at a few diffusion times.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpure.checkpoints.attention_options import usual_attention, with_attention
from jaxpure.checkpoints.diffusers_config import UNTOLD_BY_SHAPES
from jaxpure.checkpoints.foreign import reconfigured
from jaxpure.checkpoints.model import Model
from jaxpure.checkpoints.schedule_options import with_schedule
from jaxpure.checkpoints.settings import PREDICTIONS
from jaxpure.diffusion.schedule import integrated_beta
from jaxpure.errors import InputError
from jaxpure.input_warnings import report_misfit
from jaxpure.inputs.passed_tests import PassRecord
from jaxpure.models.adapters import ScoreModel
from jaxpure.models.adm import ADM
from jaxpure.models.ddpm import DDPM
from jaxpure.models.noise_prediction import predict_noise
from jaxpure.models.schedules import CONTINUOUS, Schedule
from jaxpure.models.tuning import tuned
from jaxpure.models.unet import UNet, apply_block

_log = logging.getLogger("jaxpure")
_TESTED_SETTINGS = {"schedule", "prediction", "attention_order", "heads"}
_TIMES = np.array([0.02, 0.1, 0.3, 0.6, 0.9])
"""The last time is almost pure noise. It shows only what the network predicts, and is left out of the mean error."""
_MOST_IMAGES, _MOST_PIXELS = 4, 64 * 64
_CLEARLY = 0.8
"""An error is clearly lower than another if it is below this share of it."""
_NOTICEABLY = 0.95
"""Wrong attention heads may add only a tenth to the error, but at every time, which a change of images does not."""
_LEVEL_IN_NOISE = 1.5
_NEGLIGIBLE_ERROR = 0.005
"""Only flat images give so low an error. On them even wrong heads can lower it."""
_LEAST_CORRELATION, _NEARLY_THE_BEST = 0.2, 1.1
"""Images whose neighbouring pixels correlate less are noise, on which a reading must be near the best possible one."""
_USUAL_SCHEDULES = (
    "linear",
    "cosine:steps=1000",
    "cosine:steps=4000",
    "scaled-linear:beta_start=0.00085:beta_end=0.012",
)
_USUAL_SCHEDULES_OF = {"ncsnpp": ("sub-vp", "ve")}

_compiled_block, _compiled_network = jax.jit(apply_block), jax.jit(lambda network, x, t: network(x, t))


def _network_output(network: UNet, x: Array, t: Array) -> Array:
    """Where the heads can differ, each block is compiled by itself, so that they recompile only the attention."""
    if isinstance(network, ADM | DDPM):
        return network.through_blocks(_compiled_block, x, t)
    return _compiled_network(network, x, t)


def images_to_test(image_size: int) -> int:
    """Return the number of images that the test uses."""
    return max(1, min(_MOST_IMAGES, _MOST_PIXELS // image_size**2))


@dataclasses.dataclass
class _Remembering:
    """A network whose outputs come from `output`, and are kept, since all predictions of a schedule share them."""

    network: Any
    output: Callable[[Any, Array, Array], Array] = _network_output
    errors: dict[Schedule, Float[np.ndarray, " times"]] = dataclasses.field(default_factory=dict)
    _outputs: dict[bytes, Array] = dataclasses.field(default_factory=dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def __call__(self, x: Array, t: Array) -> Array:
        key = np.asarray(x).tobytes() + np.asarray(t).tobytes()
        if key not in self._outputs:
            self._outputs[key] = self.output(self.network, x, t)
        return self._outputs[key]


class _Reading(NamedTuple):
    """One way to call a network. `changes` describes each setting in which it differs from the current reading."""

    network: _Remembering
    schedule: Schedule
    changes: dict[str, str] = {}


def _as_flags(**settings: Any) -> dict[str, str]:
    """The flag for each value that is given, under its name among a model's guesses."""
    given = {key: value for key, value in settings.items() if value}
    return {key.replace("head_width", "heads"): f"--{key.replace('_', '-')} {value}" for key, value in given.items()}


def _mean_over_times(errors: Float[np.ndarray, " times"]) -> float:
    """The mean is geometric, since the errors differ a hundredfold."""
    return float(np.nan_to_num(np.exp(np.log(errors[:-1]).mean()), nan=np.inf))


@dataclasses.dataclass
class _ScoreTest:
    score: ScoreModel
    images: Float[np.ndarray, "n h w c"]

    @functools.cached_property
    def present(self) -> _Reading:
        return _Reading(_Remembering(self.score.network), self.score.schedule)

    def errors(self, reading: _Reading) -> Float[np.ndarray, " times"]:
        """The mean squared error of the predicted noise, at each time."""
        if reading.schedule not in reading.network.errors:
            reading.network.errors[reading.schedule] = self._measure(reading)
        return reading.network.errors[reading.schedule]

    @functools.cached_property
    def _noised(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The time, ᾱ, the noise and the state, for each image at each time."""
        s, clean = np.repeat(_TIMES, len(self.images)), np.tile(2 * self.images - 1, (len(_TIMES), 1, 1, 1))
        noise = np.random.RandomState(0).standard_normal(clean.shape)
        signal = np.exp([-integrated_beta(each) for each in s])[:, None, None, None]
        return s, signal, noise, np.sqrt(signal) * clean + np.sqrt(1 - signal) * noise

    def _errors_of(self, predicted: np.ndarray) -> Float[np.ndarray, " times"]:
        return np.square(predicted - self._noised[2]).reshape(len(_TIMES), -1).mean(1)

    def _measure(self, reading: _Reading) -> Float[np.ndarray, " times"]:
        s, _, _, x = (jnp.asarray(each, jnp.float32) for each in self._noised)
        predicted, _ = predict_noise(reading.network, reading.schedule, x, s, reading.network.timestep)
        return self._errors_of(np.asarray(predicted))

    @functools.cached_property
    def _most_error(self) -> float:
        """The error above which a reading shows nothing. Only images that are themselves noise have such a bound.

        A model of natural images treats such images as noisier states than they are, so a wrong reading can lower its
        error. That error still stays above the Wiener filter's, the best linear prediction for independent pixels.
        """
        clean, (_, signal, _, x) = 2 * self.images - 1, self._noised
        if np.square(np.diff(clean, axis=2)).mean() <= 2 * (1 - _LEAST_CORRELATION) * clean.var():
            return np.inf
        wiener = np.sqrt(1 - signal) * (x - np.sqrt(signal) * clean.mean()) / (signal * clean.var() + 1 - signal)
        return _NEARLY_THE_BEST * _mean_over_times(self._errors_of(wiener))

    def error(self, reading: _Reading) -> float:
        """The reading's mean error over the times."""
        return _mean_over_times(self.errors(reading))

    def has_learned(self, reading: _Reading) -> bool:
        """Whether the reading is clearly better than the same reading of a network whose output is zero.

        An undertrained network that predicts a fraction of the noise can pass when it is read as predicting v, but it
        is then worse on pure noise.
        """
        zero = reading._replace(network=_Remembering(self.score.network, lambda network, x, t: jnp.zeros_like(x)))
        is_level_in_noise = self.errors(reading)[-1] < _LEVEL_IN_NOISE * self.errors(zero)[-1]
        return is_level_in_noise and self.error(reading) < min(_CLEARLY * self.error(zero), self._most_error)

    def with_other_schedules(self, reading: _Reading, varied: Collection[str]) -> Iterator[_Reading]:
        """Yield the reading with each common schedule and prediction that its architecture supports."""
        model = Model(self.score.network, schedule=self.score.schedule)
        schedules = (*_USUAL_SCHEDULES, *_USUAL_SCHEDULES_OF.get(model.architecture, ()))
        for text in (None, *(schedules if "schedule" in varied else ())):
            for prediction in (None, *(PREDICTIONS if "prediction" in varied else ())):
                with contextlib.suppress(InputError):
                    schedule = with_schedule(model, text, prediction).schedule
                    assert schedule is not None
                    flags = _as_flags(schedule=text, prediction=prediction)
                    yield _Reading(reading.network, schedule, reading.changes | flags)

    def with_other_attention(self, varied: Collection[str]) -> Iterator[_Reading]:
        """Yield the current reading with each common attention order and number of heads, or diffusers' defaults."""
        model, config = Model(self.score.network, assumed=tuple(varied)), vars(self.score.network.config)
        own = {key: config.get(key) for key in ("attention_order", "head_width")}
        own["heads"] = None if own["head_width"] else config.get("heads", 1)
        for overrides in usual_attention(model):
            flags = _as_flags(**{key: value for key, value in overrides.items() if value != own[key]})
            if flags.keys() <= set(varied):
                other = with_attention(model, *map(overrides.get, ("attention_order", "heads", "head_width")))
                yield _Reading(_Remembering(tuned(other.network)), self.score.schedule, flags)
        if "cosine_first" in varied:  # The weights are diffusers', and came without their config.json.
            defaults = {ours: default for ours, (_, default) in UNTOLD_BY_SHAPES.items()}
            network = _Remembering(tuned(reconfigured(model, **defaults).network))
            change = {"cosine_first": "diffusers' default config.json beside the weights"}
            yield _Reading(network, self.score.schedule, change)

    def clearly_better(self, varied: Collection[str]) -> _Reading | None:
        """The best reading that differs only in the `varied` settings, if it is clearly better than the current one.

        Trying every pair would be expensive, so the attention is chosen under only the current and the best schedule.
        """
        if self.error(self.present) < _NEGLIGIBLE_ERROR:
            return None
        schedules = {self.score.schedule, min(self.with_other_schedules(self.present, varied), key=self.error).schedule}
        attention = min(
            itertools.chain([self.present], self.with_other_attention(varied)),
            key=lambda reading: min(self.error(reading._replace(schedule=schedule)) for schedule in schedules),
        )
        readings = [each for base in (self.present, attention) for each in self.with_other_schedules(base, varied)]
        bound = _CLEARLY * self.error(self.present)
        if better := [each for each in readings if self.error(each) < bound and self.has_learned(each)]:
            better.sort(key=self.error)
            about_as_good = (each for each in better if _NOTICEABLY * self.error(each) < self.error(better[0]))
            return min(about_as_good, key=lambda reading: len(reading.changes))
        is_lower = (self.errors(attention) < _NOTICEABLY * self.errors(self.present))[:-1].all()
        return attention if is_lower and self.has_learned(attention) else None


def contest_score(name: str, score: ScoreModel, images: Float[np.ndarray, "n h w c"]) -> None:
    """Raise an error if the images contradict a guessed setting of the score model. For a stated setting, warn."""
    varied = {*score.guessed, *score.stated}
    if not varied & _TESTED_SETTINGS or score.network.usual_schedule().name in CONTINUOUS:
        return
    if (record := PassRecord("score", (score, images))).exists:
        return
    _log.info("%s: testing the settings that the checkpoint does not record, on %d of the images.", name, len(images))
    test = _ScoreTest(score, images)
    if better := test.clearly_better(varied):
        finding = (
            f"{name} predicts the noise in these images with a mean squared error of {test.error(test.present):.2g} "
            f"under the current settings, and of {test.error(better):.2g} with {' '.join(better.changes.values())}."
        )
        advice = "The checkpoint does not record these settings, so give the ones with which the model was trained."
        report_misfit(finding, advice, is_stated=better.changes.keys() <= set(score.stated))
    else:
        record.keep()
