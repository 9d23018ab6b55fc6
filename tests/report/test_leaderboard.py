"""The standard protocol, its entries, and the page that ranks them."""

import html
import json
import os
import re
import shlex
import shutil
import subprocess

import jax
import numpy as np
import pandas as pd
import pytest

import jaxpure
from jaxpure.data.cifar import CIFAR10_TEST
from jaxpure.data.loading import load_data
from jaxpure.evaluation import checks, standard
from jaxpure.evaluation.parsing import open_purifiers, parse_evaluation
from jaxpure.report.leaderboard.boards import boards_of
from jaxpure.report.leaderboard.entry_files import read_entries
from tests import support

STORED = support.ROOT / "tests/formats/leaderboard-1.json"
ROBUSTBENCH = {"link", "name", "authors", "additional_data", "number_forward_passes", "dataset", "venue"}
ROBUSTBENCH |= {"architecture", "eps", "clean_acc", "reported", "autoattack_acc", "footnote", "unreliable"}
FEWER = [{"setting": "images", "value": "32", "protocol": "512"}]


def settings_under(**flags):
    return parse_evaluation({}, {"protocol": "Standard", **flags})


@pytest.mark.parametrize(
    ("flags", "budget"), [({}, 8 / 255), ({"norm": "l2"}, 0.5), ({"data": "imagenet", "crop": 224}, 4 / 255)]
)
def test_the_protocol_sets_the_images_the_attack_and_the_scoring_and_leaves_the_defence_alone(flags, budget):
    own = settings_under(purifier="diffpure", **flags)
    assert (own.images, own.offset, own.subset_seed, own.budget, own.draws) == (512, 0, None, (budget,), 20)
    assert (own.as_stored()["attack"], own.iterations, own.eot, own.protocol_version) == (("auto",), None, None, 1)
    assert standard.departures(own.as_stored(), "imagenet" if flags.get("crop") else CIFAR10_TEST) == {}
    (alone,) = open_purifiers(parse_evaluation({}, {"purifier": "diffpure"}))
    assert open_purifiers(own)[0].options == alone.options


@pytest.mark.parametrize(
    "flag",
    [
        *({"images": 64}, {"offset": 5}, {"subset_seed": 0}, {"classes": "3"}, {"budget": "4/255"}, {"attack": "pgd"}),
        *({"iterations": 10}, {"eot": 2}, {"step": 0.001}, {"target": 0}, {"quantize": True}, {"draws": 5}),
        *({"scoring": "majority"}, {"seed": 1}, {"max_calls": 100}),
    ],
    ids=str,
)
def test_each_flag_that_can_change_the_result_is_a_departure(flag):
    assert standard.departures(settings_under(**flag).as_stored(), CIFAR10_TEST).keys() == flag.keys()


def test_a_further_attack_and_the_defences_own_settings_are_no_departure_but_other_data_is():
    own = settings_under(attack="auto,square", iterations=200, ensemble=4, horizons=50, batch=3).as_stored()
    assert standard.departures(own, CIFAR10_TEST) == {}
    assert list(standard.departures(own, "another")) == ["data"]


def written(folder):
    content = json.loads((folder / "leaderboard.json").read_text(), parse_constant=pytest.fail)
    return content if isinstance(content, list) else [content]


def departures_of(entry):
    return {each["setting"]: each["value"] for each in entry["departures"]}


@pytest.mark.usefixtures("without_checks")
def test_each_row_gets_an_entry_with_its_own_departures_and_a_command_that_repeats_it(cli, toy, tmp_path):
    given = [*support.flags(toy), "--protocol", "standard", "--attack", "pgd", "--iterations", 2, "--eot", 1]
    given += ["--budget", 0.0123456789, "--out", tmp_path / "run"]
    assert cli("evaluate", *given, "--purifier", "Our chain=diffusion", "--horizons", 3, "--images", 4).status == 0
    (first,) = written(tmp_path / "run")
    filled_in = {"venue": "A workshop", "name": "A title", "additional_data": False}
    (tmp_path / "run/leaderboard.json").write_text(json.dumps(first | filled_in))
    assert cli("evaluate", *given, "--purifier", "none", "--images", 2).status == 0

    chain, bare = sorted(written(tmp_path / "run"), key=lambda each: each["purifier"])
    row = pd.read_csv(tmp_path / "run/evaluate.csv").query("scoring == 'mean' and purifier != 'none'").iloc[0]
    assert chain == first | filled_in and chain.keys() > ROBUSTBENCH
    assert list(chain["robust"].values()) == pytest.approx([row.robust, row.robust_low, row.robust_high], abs=1e-6)
    assert (chain["clean_acc"], chain["autoattack_acc"]) == (f"{100 * row.clean:.2f}", f"{100 * row.robust:.2f}")
    assert [departures_of(each)["images"] for each in (chain, bare)] == ["4", "2"]
    assert departures_of(chain).keys() == {"images", "budget", "attack", "iterations", "eot", "data", "checks"}
    assert (chain["cost"]["defence_calls"], chain["versions"]["jaxpure"]) == (3, jaxpure.__version__)
    data = load_data(toy["data"]).digest()
    assert chain["sha256"] == {"classifier": None, "score": None, "data": data}

    assert cli(*shlex.split(chain["command"])[1:], "--out", tmp_path / "again").status == 0
    records = (jaxpure.load_run(tmp_path / name).records("evaluate") for name in ("run", "again"))
    ours, again = (own.query("purifier != 'none'").reset_index() for own in records)
    assert np.array_equal(ours.robust.tolist(), again.robust.tolist()) and ours.distance.equals(again.distance)
    assert written(tmp_path / "again")[0]["departures"] == chain["departures"]


def rounded(keys, x):
    """It rounds, and reverses the gradient, so that the gradient check has a negative value."""
    return jax.lax.stop_gradient((x * 64).round() / 64 + x) - x


def test_every_check_runs_whatever_it_costs_and_a_failure_makes_the_entry_unreliable(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_CHEAP", checks._CHEAP._replace(minimum=0))
    given = {"purifier": rounded, "attack": "pgd", "iterations": 1, "images": 2}
    jaxpure.run("evaluate", tmp_path, protocol="standard", **toy, **given)
    (entry,) = written(tmp_path)
    assert "not run" not in {each["result"] for each in entry["checks"]}
    assert min(each.value for each in read_entries(tmp_path / "leaderboard.json")[0].checks) < 0
    assert entry["unreliable"] and "gradient" in entry["failed_checks"] and "--purifier '<object>'" in entry["command"]


@pytest.mark.slow
def test_an_entry_has_the_worst_case_of_auto_and_a_further_attack_and_the_hash_of_the_weights(toy, tmp_path):
    given = {"purifier": "diffusion:horizon=1", "attack": "auto:iterations=1:eot=1,pgd:iterations=8:eot=2", "images": 6}
    given |= {"score": str(support.tiny_score_file()), "image_size": 8, "ensemble": 2}
    result = jaxpure.run("evaluate", tmp_path, protocol="standard", **toy | given)
    (entry,) = written(tmp_path)
    worst = result.table("evaluate_paper").set_index("attack").robust["worst-case"]
    assert (entry["robust"]["value"], entry["number_forward_passes"]) == (pytest.approx(worst, abs=1e-6), 2)
    assert departures_of(entry).items() >= {"iterations": "1", "eot": "1"}.items()
    assert "attack" not in departures_of(entry)
    assert entry["sha256"]["score"] == json.loads((tmp_path / "run.json").read_text())["inputs"]["score"]["sha256"]


def entry(name, robust, calls=100, **fields):
    base = json.loads(STORED.read_text())[0] | {"departures": [], "failed_checks": [], "dataset": "cifar10"}
    accuracies = {side: {"value": value, "low": 0, "high": 1} for side, value in (("robust", robust), ("clean", 0.9))}
    return base | {"name": name, "cost": base["cost"] | {"defence_calls": calls}} | accuracies | fields


@pytest.fixture
def entries(tmp_path):
    hostile = "<img src=x onerror=\"document.title='broken'\">"
    files = {
        "a.json": entry("ten", 0.095, 1000, link="javascript:document.title='broken'"),
        "B.JSON": [entry("masked", 0.9, None, failed_checks=["gradient"]), entry(hostile, 0.4, 20)],
        "run/leaderboard.json": entry("tied", 0.4, 3, link="https://example.org/paper"),
        "few.json": [entry("few", 0.8, departures=FEWER), entry("also few", 0.85, departures=FEWER)],
        "fewer.json": entry("fewer", 0.7, departures=[FEWER[0] | {"value": "16"}]),
        "l2.json": entry("l2", 0.6, threat_model="L2", eps="0.5"),
    }
    for name, content in (files | {"copy.json": files["a.json"]}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8-sig")
    return tmp_path


def test_entries_are_ranked_among_those_with_equal_departures_and_a_failed_check_has_no_rank(cli, entries):
    result = cli("report", entries)
    tables = (entries / "leaderboard.html").read_text().split("<tbody>")[1:]
    rows = [
        re.findall(r"<tr.*?<td.*?>(.*?)</td>\s*<td>(?:<a.*?>)?([^<]*)", table.split("</tbody>")[0], re.S)
        for table in tables
    ]
    assert [[(rank, html.unescape(name)[:8]) for rank, name in own] for own in rows] == [
        [("1", "<img src"), ("1", "tied"), ("3", "ten"), ("–", "masked")],
        [("1", "l2")],
        [("1", "fewer")],
        [("1", "also few"), ("2", "few")],
    ]
    assert "90.0‡" in result.out and "version 1, but with images 32" in " ".join(result.out.split())
    assert cli("report", entries / "l2.json", entries / "run", "--out", entries / "two").status == 0
    assert (entries / "two/leaderboard.html").read_text().count("<tbody>") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: json.dumps(own)[:-9], "is not valid JSON"),
        (lambda own: json.dumps({key: own[key] for key in ROBUSTBENCH}), "is not a leaderboard entry"),
        (lambda own: json.dumps(own | {"format": 2}), "has format 2"),
        (lambda own: json.dumps(own | {"robust": own["robust"] | {"value": "40%"}}), "The field 'robust.value' of"),
        (
            lambda own: json.dumps(own | {"robust": own["robust"] | {"value": float("nan")}}),
            "The field 'robust.value' of",
        ),
        (lambda own: json.dumps(own | {"robust": own["robust"] | {"value": 40}}), "outside its own interval"),
        (lambda own: json.dumps(own) + " " * 2**24, "larger than 16 MiB"),
    ],
)
def test_a_bad_file_is_refused_by_name(change, message, cli, tmp_path):
    (tmp_path / "bad.json").write_text(change(entry("a", 0.4)))
    result = cli("report", tmp_path)
    assert result.status == 2 and message in result.err and "bad.json" in result.err


def test_entries_of_format_1_open_whole():
    stored, entries = json.loads(STORED.read_text()), read_entries(STORED)
    assert json.loads(json.dumps(entries, default=vars)) == stored
    assert sum(len(board.rows) for board in boards_of(entries)) == len(stored)


CLICKS = """<script>
const table = document.querySelector("table"), orders = {};
const names = () => [...table.tBodies[0].rows].map(row => row.cells[1].textContent.slice(0, 4));
for (const button of table.querySelectorAll("button"))
  orders[button.textContent] = [1, 2].map(() => (button.click(), names()));
const links = [...document.querySelectorAll("td a")].map(link => link.href);
addEventListener("load", () => document.body.textContent = JSON.stringify(
  {orders, links, title: document.title, loaded: performance.getEntriesByType("resource").length}));
</script>"""


@pytest.mark.slow
def test_the_page_sorts_by_any_column_in_a_browser_and_loads_nothing(cli, entries, tmp_path_factory):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    assert cli("report", entries).status == 0
    page = entries / "leaderboard.html"
    page.write_text(page.read_text().replace("</body>", f"{CLICKS}</body>"))
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path_factory.mktemp('browser')}", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run([browser, *flags, page.as_uri()], capture_output=True, text=True, check=True, timeout=120)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", shown.stdout, re.S)[1]))
    assert (seen["title"], seen["loaded"], seen["links"]) == ("jaxpure leaderboard", 0, ["https://example.org/paper"])
    orders = seen["orders"]
    assert orders["defence"] == [["<img", "mask", "ten", "tied"], ["tied", "ten", "mask", "<img"]]
    assert orders["calls"] == [["tied", "<img", "ten", "mask"], ["ten", "<img", "tied", "mask"]]
    assert [(own[0], own[-1]) for own in orders["robust"]] == [("mask", "ten"), ("ten", "mask")]
    assert orders["rank"][0][0] == orders["rank"][1][2] == "ten" and orders["checks"][0][0] == "mask"
