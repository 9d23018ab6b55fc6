"""The commands that were made for the plain chain, on other purifiers."""

import numpy as np
import pytest

import jaxpure
from jaxpure.runs.folder import RunFolder
from jaxpure.study.parsing import parse_study
from jaxpure.study.run import open_study
from tests import support
from tests.support import flags


@pytest.mark.slow
@pytest.mark.parametrize("purifier", ["gdmp:rounds=2:strength=60000", "dda"])
def test_the_analyses_agree_on_a_guided_chain(purifier, toy, tmp_path):
    """Differences, tangents and the trajectory each reach the guide by a way of their own."""
    injection = {"method": "tangent", "check_images": 2, "epsilons": 0.01, "positions": [0.2, 0.6]}
    study = {"horizons": 10, "images": 2, "control_images": 0, "coupling": "shared", "purifier": purifier}
    study |= {"trajectory": {}, "injection": injection, "sensitivity": {"worst_at": "none"}}
    open_study(parse_study(toy | study, {}), tmp_path / "run").execute(lambda total: lambda done: None)
    records = RunFolder(tmp_path / "run").records()
    tangents, differences = (
        rows.sort_values(["image", "q"]).ratio for _, rows in records["injection"].groupby("epsilon")
    )
    np.testing.assert_allclose(tangents, differences, rtol=1e-2)

    stored, purify = np.load(toy["data"]), jaxpure.load_purifier(purifier, support.score, horizon=10)
    attacked = np.concatenate([np.load(path) for path in sorted(tmp_path.glob("run/attacked/*.npy"))])
    ends = [purify(jaxpure.image_keys(0, [0, 1]), x) for x in (stored["images"][:2], attacked)]
    final = records["trajectory"].query("t == 0").sort_values("image").distance
    np.testing.assert_allclose(final, 2 * np.linalg.norm((ends[0] - ends[1]).reshape(2, -1), axis=1), rtol=1e-3)
    assert np.isfinite(records["sensitivity"].select_dtypes("number")).all().all()


@pytest.mark.parametrize(("purifier", "cause"), [("jpeg", "jpeg"), ("diffpure:clip=false", "always clip")])
def test_an_analysis_refuses_a_purifier_that_it_would_not_run_as_given(purifier, cause, cli, toy):
    result = cli("trajectory", *flags(toy), "--purifier", purifier)
    assert result.status == 2
    assert cause in result.err
