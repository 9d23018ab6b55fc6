"""Certification as a resumable job. Each chunk certifies some images at one σ."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxpure.activity import doing
from jaxpure.certificates.radius import ABSTAINS, fewest_wins, radius
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.certificates.votes import BaseClassifier, count_votes, vote_batches
from jaxpure.devices.sharding import replicated
from jaxpure.diffusion.noise import Stream, image_keys
from jaxpure.errors import RunError
from jaxpure.inputs.opening import Inputs
from jaxpure.inputs.scaling import largest_gain, scaled
from jaxpure.protocols import Progress
from jaxpure.runs.job import ChunkResult, Done, Estimate, Job, stretches

_CHUNK_STEPS, _MOST_CHUNK_IMAGES = 200, 256
_MOST_CHECKS = 50
"""The largest number of times that an image is checked for whether it can still be certified."""
_TIMED_STEPS = 2

Counts = Int[np.ndarray, " images"]


def _measurement(sigma: float) -> str:
    return f"certify/{sigma!r}"


class CertificateChunk(NamedTuple):
    """One σ on the images at `rows`. `work` is the most noise samples that the chunk can need."""

    sigma: float
    rows: range
    work: int

    @property
    def measurements(self) -> list[str]:
        """The name of the chunk's one measurement, which is that of its σ."""
        return [_measurement(self.sigma)]


class CertificateJob(Job[CertificateChunk]):
    """Counts each image's votes at each σ. If the inputs have no score model, the images are not denoised.

    A score model for another image size needs white noise at its own size. So the clean image is resized, and σ is
    multiplied by the largest factor by which resizing can lengthen a perturbation. The radius then holds for the image
    at its original size.
    """

    def __init__(self, inputs: Inputs, settings: CertificateSettings) -> None:
        self._score, self._logits = replicated((inputs.scores.get(inputs.precisions["denoising"]), inputs.logits))
        self.classes, self.data, self.settings = inputs.classes, inputs.data, settings
        self.images, self.batch = len(inputs.data), inputs.batch
        self._noisy_sides = inputs.sides.get("score", inputs.data.sides)
        self._noise_factor = largest_gain(inputs.data.sides, self._noisy_sides)
        self._samples_per_image = settings.selection_samples + settings.samples

    @property
    def _lanes(self) -> int:
        return self.batch * jax.local_device_count()

    @property
    def _chunk_images(self) -> int:
        per_host = math.ceil(self.images / jax.process_count())
        return max(1, min(_CHUNK_STEPS * self._lanes // self._samples_per_image, _MOST_CHUNK_IMAGES, per_host))

    def plan(self, done: Done) -> list[CertificateChunk]:
        chunks, size = [], self._chunk_images
        for sigma in self.settings.sigmas:
            for _, missing in stretches({_measurement(sigma): self.images}, done):
                all_rows = (missing[start : start + size] for start in range(0, len(missing), size))
                chunks += [CertificateChunk(sigma, rows, len(rows) * self._samples_per_image) for rows in all_rows]
        return sorted(chunks, key=lambda chunk: chunk.rows.start)

    def _inputs(self, chunk: CertificateChunk) -> tuple[Any, ...]:
        """The first arguments of `count_votes`. Every chunk is padded to one size, so that one program is compiled."""
        data = self.data[(chunk.rows.start + np.arange(self._chunk_images)).clip(max=chunk.rows.stop - 1)]
        sigma: Any = np.float32(chunk.sigma * self._noise_factor)
        base = BaseClassifier(self._score, self._logits, sigma, self.classes, data.sides)
        images = scaled(jax.numpy.asarray(data.floats()), self._noisy_sides)
        return base, image_keys(self.settings.seed, data.ids), replicated(images)

    def _few_steps(self, chunk: CertificateChunk) -> tuple[Any, ...]:
        _, batch = next(vote_batches(np.zeros(1, int), np.ones(1, int), self._lanes, self._chunk_images))
        return *self._inputs(chunk), np.int32(Stream.SCORING), np.int32(_TIMED_STEPS), batch

    def memory(self, chunks: list[CertificateChunk]) -> int:
        return count_votes.memory(*self._few_steps(chunks[0])) if chunks else 0

    def estimate(self, chunks: list[CertificateChunk]) -> Estimate:
        noise_samples = sum(chunk.work for chunk in chunks)
        seconds = count_votes.timed(*self._few_steps(chunks[0]))[1] if chunks else 0.0
        evaluations = 0 if self._score is None else noise_samples
        return Estimate(evaluations, self.memory(chunks), seconds * noise_samples / (_TIMED_STEPS * self._lanes))

    @doing("Counting votes under noise", compiles="the smoothed classifier")
    def run_chunk(self, chunk: CertificateChunk, progress: Progress) -> ChunkResult:
        settings, data, inputs = self.settings, self.data[chunk.rows.start : chunk.rows.stop], self._inputs(chunk)
        count, all_steps = len(data), 0

        def votes_in(stream: Stream, first: Counts, noise_samples: Counts) -> Int[np.ndarray, "images classes"]:
            nonlocal all_steps
            votes = np.zeros((count, self.classes + 1), int)
            for real, batch in vote_batches(first, noise_samples, self._lanes, self._chunk_images):
                steps = math.ceil(real / self._lanes)
                votes += np.asarray(count_votes(*inputs, np.int32(stream), np.int32(steps), batch)).sum(0)[:count]
                for image in data.ids[votes[:, -1] > 0]:
                    raise RunError(
                        f"The denoised image or the logits of image {image} are not finite under noise of σ = "
                        f"{chunk.sigma:g}, so the image was not scored. Check the models at this noise level."
                    )
                all_steps += steps
                progress(real)
            return votes[:, :-1]

        wins, drawn = np.zeros(count, int), np.zeros(count, int)
        candidates = votes_in(Stream.SELECTION, drawn, np.full(count, settings.selection_samples)).argmax(1)
        while (noise_samples := self._next_sample_counts(wins, drawn)).any():
            wins += votes_in(Stream.SCORING, drawn, noise_samples)[np.arange(count), candidates]
            drawn += noise_samples
        progress(int((settings.samples - drawn).sum()))
        certified = wins >= fewest_wins(settings.samples, settings.alpha)
        columns = {
            "image": data.ids,
            "sigma": chunk.sigma,
            "label": data.labels,
            "prediction": np.where(certified, candidates, ABSTAINS),
            "radius": radius(chunk.sigma, wins, settings.samples, settings.alpha),
            "wins": wins,
            "draws": drawn,
        }
        evaluations = 0 if self._score is None else all_steps * self._lanes
        return ChunkResult({"certify": pd.DataFrame(columns)}, evaluations, settings.sigmas.index(chunk.sigma))

    def _next_sample_counts(self, wins: Counts, drawn: Counts) -> Counts:
        """Count each image's noise samples before its next check: 0 once it must abstain or has used them all."""
        samples = self.settings.samples
        needed = fewest_wins(samples, self.settings.alpha)
        losses_to_spare, left = samples - needed - (drawn - wins), samples - drawn
        until_check = np.where(wins >= needed, left, np.maximum(losses_to_spare + 1, samples // _MOST_CHECKS))
        return np.where(losses_to_spare < 0, 0, np.minimum(until_check, left))
