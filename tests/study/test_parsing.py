import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpure.api.parts import parse_parts
from jaxpure.errors import InputError
from jaxpure.inputs.precision import resolve
from jaxpure.report.content import settings_display
from jaxpure.runs.study_files import STUDIES, read_study
from jaxpure.study.parsing import parse_study
from tests.support import ROOT

CLEAN = """images = 8
control_images = 2
coupling = ["shared"]
[attack]
budget = "4/255"
[horizon]
horizons = [100, 200]
"""


def parse(text, tmp_path, **flags):
    (tmp_path / "study.toml").write_bytes(text.encode())
    return parse_study(read_study(str(tmp_path / "study.toml")), flags)


def test_a_study_as_people_save_it(tmp_path):
    clean = parse(CLEAN, tmp_path)
    assert (clean.horizon.images, clean.attack.budget, clean.attack.step) == (8, 4 / 255, 1 / 255)
    typed = '\ufeffImages = 8\r\n\r\ncontrol-images = 2.0\r\ncoupling = "Shared"\r\n'
    typed += '[Attack]\r\nbudget = "4 / 255"\r\n[HORIZON]\r\nhorizons = "200, 100"'
    assert parse(typed, tmp_path) == clean


def test_flags_win_over_the_file(tmp_path):
    study = parse(CLEAN + "images = 5\n[trajectory]", tmp_path, horizons="50", norm="L2")
    assert (study.horizon.images, study.trajectory.images) == (5, 8)
    assert (study.horizon.horizons, study.trajectory.horizons, study.attack.norm, study.seed) == ((50,), (50,), "l2", 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[injection]\nepsilon = 1e-3", "Did you mean 'epsilons'"),
        ("[trajectroy]", "Did you mean 'trajectory'"),
        ("horizon = 100", "use the key 'horizons'"),
        ("horizons = 0.1\n[horizon]", "write 100"),
        ("horizons = 2000\n[horizon]", "from 1 to 1000"),
        ("[attack]\nbudget = 8\n[horizon]", "Did you mean 8/255"),
        ("[attack]\nbudget = 8/255", "Write fractions in quotes"),
        ("images = 0\n[horizon]", "images must be 1 or more"),
        ("images = 2.5\n[horizon]", "whole number"),
        ("seed = 1", "no experiment"),
        ("seed = 1\nSeed = 2", "given twice"),
        ('coupling = "independent"\n[injection]\nmethod = "tangent"', "needs shared coupling"),
        (f"[injection]\nepsilons = {list(range(1, 200))}", "the limit is 1,000,000"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parse(text, tmp_path)


def test_positions_that_share_a_level_get_a_warning(tmp_path, caplog):
    parse("stride = 50\nhorizons = 100\n[injection]\npositions = [0.1, 0.2, 0.9]", tmp_path)
    assert "they fall on levels 100, 100, 50" in caplog.text


scalars = st.one_of(
    st.booleans(), st.integers(), st.floats(), st.text(max_size=5), st.sampled_from(["8/255", "1/0", "none"])
)
keys = st.sampled_from(
    ["images", "horizons", "stride", "seed", "coupling", "epsilons", "budget", "steps", "worst_at", "x"]
)
tables = st.dictionaries(keys, scalars | st.lists(scalars, max_size=3), max_size=2)


@given(tables, st.sampled_from(["injection", "damping", "sensitivity", "attack"]), tables)
def test_any_table_gives_a_study_or_a_message(top, name, section):
    with contextlib.suppress(InputError):
        study = parse_study({"horizon": {}, **top, name: section}, {})
        assert all(type(h) is int and 1 <= h <= 1000 for e in study.experiments.values() for h in e.horizons)


@pytest.mark.parametrize(
    "path", [*sorted(STUDIES.glob("*.toml")), *sorted((ROOT / "experiments").glob("*.toml"))], ids=lambda p: p.name
)
def test_shipped_studies_parse(path, tmp_path):
    content = read_study(str(path))
    tables, parts = content.get("evaluate"), parse_parts(content, {}, tmp_path)
    assert len(parts) == (len(tables) if isinstance(tables, list) else 1)
    assert all(part.settings.purifier if "evaluate" in content else part.settings.experiments for part in parts)


def test_the_commented_paper_study_is_the_named_one():
    assert parse_study(read_study(str(ROOT / "experiments/paper.toml")), {}) == parse_study(read_study("paper"), {})


def test_departures_are_marked():
    settings = parse_study({"trajectory": {}}, {"images": "4"}).flat()
    rows = {name: rest for name, *rest in settings_display({"settings": settings}).rows}
    assert rows["trajectory.images"] == ["4", "* paper: 1000"]
    assert rows["trajectory.horizons"] == ["200", ""]
    assert rows["attack.budget"] == ["8/255", ""]


def test_precision_by_device_and_work(caplog):
    assert resolve("auto", "chains", "cpu") == resolve("auto", "shared injection", "gpu") == "float32"
    assert resolve("auto", "chains", "gpu") == resolve("auto", "derivatives", "tpu") == "bfloat16"
    assert resolve("float16", "chains", "gpu") == "float16"
    assert not caplog.text
    assert resolve("bfloat16", "shared injection", "gpu") == "bfloat16"
    assert resolve("float16", "derivatives", "gpu") == "float16"
    assert "measure rounding" in caplog.text
    assert "underflow" in caplog.text
