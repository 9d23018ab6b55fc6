"""A run folder notices an edit to what a user's code does, and no other edit."""

import functools
import importlib
import sys

import jax
import numpy as np
import pytest

import jaxpure
from jaxpure.attacks.user_attack import UserAttack
from jaxpure.inputs.identities import attack_identity
from jaxpure.runs.description import refuse_changes
from tests import support

HELPERS = """
import jax, jax.numpy as jnp

def ascent(logits, keys, x, labels):
    return jnp.sign(jax.grad(lambda x: -jax.nn.log_softmax(logits(keys, x))[jnp.arange(len(x)), labels].sum())(x))
"""
METHODS = """
import os, jax, jax.numpy as jnp, numpy as np
from own_helpers import ascent

STEPS, STEP = 12, 0.25

def purify(keys, x):
    return x + jax.lax.stop_gradient(jnp.round(255 * x) / 255 - x)

def attack(logits, keys, x, labels, *, norm, budget):
    def step(_, z):
        return (z + STEP * budget * ascent(logits, keys, z, labels)).clip(x - budget, x + budget)

    return jax.lax.fori_loop(0, STEPS, step, x)

def from_numpy(logits, keys, x, labels, *, norm, budget):
    start = x + np.random.uniform(-budget, budget, x.shape).astype("float32")
    return start + budget * ascent(logits, keys, start, labels)

def from_entropy(logits, keys, x, labels, *, norm, budget, share=1):
    return x + share * np.random.default_rng().uniform(-budget, budget, x.shape)
"""


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Writes and imports the user's two files, with one text replaced by another."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        assert old in HELPERS + METHODS
        for name, text in {"own_helpers": HELPERS, "own_methods": METHODS}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new) if old else text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("own_methods")

    yield write
    for name in ("own_helpers", "own_methods"):
        sys.modules.pop(name, None)


def identity(function):
    found = attack_identity(UserAttack("mine", function, {}), (8, 8, 3), 3, "linf")
    return {f"attack {key}": value for key, value in found.items()}


def test_a_folder_refuses_an_edited_gradient_or_attack_and_takes_a_reworded_one(edited, without_checks, toy, tmp_path):
    def run(images):
        own = {"purifier": "own_methods:purify", "attack": "own_methods:attack"}
        return jaxpure.run("evaluate", tmp_path / "run", **toy, **own, images=images).table("evaluate")

    edited()
    assert set(run(2).robust) == {0}
    edited("x + jax.lax.stop_gradient(jnp.round(255 * x) / 255 - x)", "jnp.round(255 * x) / 255")
    with pytest.raises(jaxpure.InputError, match="the purifier own_methods:purify now has a different gradient"):
        run(2)
    edited("return jnp.sign(", "return -jnp.sign(")
    with pytest.raises(jaxpure.InputError, match="the attack own_methods:attack now gives different outputs"):
        run(2)
    edited("    def step(_, z):", "    def step(index, z):  # One projected step.")
    assert set(run(3).images) == {3}


@pytest.mark.parametrize(
    ("attack", "old", "new"),
    [
        ("attack", "12, 0.25", "12, 0.5"),
        ("attack", "12, 0.25", "120, 0.25"),
        ("from_numpy", "return jnp.sign(", "return -jnp.sign("),
        ("from_entropy", "x + share *", "x + 0.5 * share *"),
    ],
    ids=["step of an inner function", "iterations after convergence", "helper of a random attack", "source file"],
)
def test_an_edited_attack_has_another_identity(attack, old, new, edited):
    first = identity(getattr(edited(), attack))
    assert list(first) == ["attack source sha256" if attack == "from_entropy" else "attack probe"]
    refuse_changes("run", first, identity(getattr(edited(), attack)))
    with pytest.raises(jaxpure.InputError, match="different settings"):
        refuse_changes("run", first, identity(getattr(edited(old, new), attack)))


class Bound:
    def __init__(self, attack, share):
        self.attack, self.share = attack, share

    def __call__(self, logits, keys, x, labels, *, norm, budget):
        self.latest = self.attack(logits, keys, x, labels, norm=norm, budget=budget, share=self.share)
        return self.latest


@pytest.mark.parametrize("bind", [functools.partial, Bound])
def test_an_attack_that_does_not_repeat_is_identified_by_its_bound_values_too(bind, edited):
    attack = edited().from_entropy
    assert identity(bind(attack, share=1)) == identity(bind(attack, share=1)) != identity(bind(attack, share=0.5))


def test_a_compiled_attack_is_probed(edited):
    attack = edited().attack
    refuse_changes("run", identity(attack), identity(jax.jit(attack, static_argnames=("norm", "budget"))))


def test_probing_leaves_the_users_random_state(edited):
    np.random.seed(5)
    identity(edited().from_numpy)
    assert np.random.random() == np.random.RandomState(5).random()


@pytest.mark.parametrize(("study", "settings"), [("evaluate", {"purifier": None}), ("horizon", {"horizons": 2})])
def test_a_folder_refuses_a_classifier_with_an_edited_gradient(study, settings, without_checks, toy, tmp_path):
    def run(classifier):
        attack = {"attack": "pgd"} if study == "evaluate" else {"coupling": "shared"}
        jaxpure.run(study, tmp_path, **toy | {"classifier": classifier}, **settings, **attack, images=2, iterations=1)

    run(lambda x: support.logits(jax.lax.stop_gradient(x)))
    with pytest.raises(jaxpure.InputError, match="the classifier now has a different gradient"):
        run(support.logits)
