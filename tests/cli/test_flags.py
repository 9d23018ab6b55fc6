import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import jaxpure
from jaxpure.certificates.settings import CertificateSettings
from jaxpure.cli.flags import given, with_flags
from jaxpure.cli.help import flags_by_heading
from jaxpure.cli.main import app
from jaxpure.errors import InputError
from jaxpure.evaluation.settings import EvaluationSettings
from jaxpure.settings import Range, Settings, declared, proper_keys, setting, with_keywords
from jaxpure.study.settings import EXPERIMENTS, Study


@pytest.mark.parametrize(
    "line", (Path(__file__).parent / "released_flags.txt").read_text().splitlines(), ids=lambda line: line.split(":")[0]
)
def test_every_released_flag_is_still_there(line):
    names, released = line.split(":")
    command = typer.main.get_command(app)
    for name in names.split():
        command = command.commands[name]
    assert set(released.split()) <= {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}


def test_the_released_keywords_keep_their_defaults():
    def keywords(function):
        return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}

    assert keywords(jaxpure.pgd) == {"norm": "linf", "budget": 8 / 255, "iterations": 20, "step": None}
    open_ones = dict.fromkeys(["budget", "iterations", "step", "eot", "batch"])
    given_ones = {"attack": "auto", "gradient": "exact", "norm": "linf", "draws": 10, "surrogate": 5, "seed": 0}
    later = {"attacked": None, "target": None, "quantize": False, "scoring": "mean", "protocol": None}
    later |= {"ensemble": 1, "known_noise": False, "max_calls": None}
    assert keywords(jaxpure.evaluate) == open_ones | given_ones | {"last_draw": False} | later


@pytest.mark.parametrize("command", ["", "evaluate", "demo", "bench", "train", "train score"])
def test_no_switch_shows_a_value_in_the_help(cli, command):
    shown = cli(*command.split(), "--help").out
    assert "--help" in shown
    assert "bool" not in shown.lower()


def test_the_help_of_evaluate_begins_with_the_common_flags_and_gives_every_other_a_heading(cli):
    by_heading = flags_by_heading(typer.main.get_command(app).commands["evaluate"])
    common = " ".join(flag.name for flag in by_heading["Common options"])
    assert common == "purifier classifier score data images attack norm budget protocol out dry_run"
    assert re.findall(r"╭─ (.*?) ─", cli("evaluate", "--help").out) == list(by_heading)


@pytest.mark.parametrize("kind", [EvaluationSettings, CertificateSettings, Study, *EXPERIMENTS.values()])
def test_the_error_for_a_word_in_place_of_a_number_gives_an_example_that_the_setting_accepts(kind):
    for own in declared(kind).values():
        if {own.kind, *typing.get_args(own.kind)} & {int, float}:
            with pytest.raises(InputError, match="must be a (whole )?number, such as") as refusal:
                own.read("many")
            for example in re.search("such as (.*), not 'many'", str(refusal.value))[1].split(" or "):
                own.read(example)


@dataclasses.dataclass(kw_only=True)
class Example(Settings):
    step_sizes: tuple[float, ...] = setting((2 / 255,), "How far to go.", within=Range(0, 1, open_low=True))


def from_a_flag(value):
    made, example = [], typer.Typer(rich_markup_mode=None)

    @example.command()
    @with_flags(declared(Example).values())
    def command(**flags):
        made.append(Example(**given(flags)))

    assert "How far to go. Default: 2/255." in CliRunner().invoke(example, ["--help"]).output
    CliRunner().invoke(example, ["--step-sizes", value], catch_exceptions=False)
    return made[0]


def from_a_study_key(value):
    return Example.from_table(proper_keys("example", {"Step-Sizes": value}, Example))


def from_a_keyword(value):
    @with_keywords(Example)
    def function(**keywords):
        return Example(**keywords)

    assert str(inspect.signature(function)) == f"(*, step_sizes: tuple[float, ...] = {(2 / 255,)})"
    return function(step_sizes=value)


@pytest.mark.parametrize("make", [from_a_flag, from_a_study_key, from_a_keyword])
def test_one_declaration_gives_the_flag_the_key_and_the_keyword(make):
    assert make("1, 1/4").step_sizes == (0.25, 1)
    for refused in ("0", "1.5", "nan"):
        with pytest.raises(InputError, match=f"step_sizes must be above 0 and at most 1, not {refused}"):
            make(refused)
