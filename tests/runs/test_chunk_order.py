"""The order of a folder's records does not depend on the random names of its chunks."""

import jaxpure
from tests import support


def test_chunks_of_separate_commands_are_joined_in_one_order_whatever_their_names(cli, toy, tmp_path):
    sizes = ("--gradient", "classifier", "--iterations", 1, "--images", 2, "--draws", 1, "--out", tmp_path)
    for purifier in ("none", "blur"):
        assert cli("evaluate", *support.flags(toy), *sizes, "--purifier", purifier).status == 0
    for prefix in ("000000-a", "000000-b"):
        for place, chunk in enumerate(sorted((tmp_path / "records").iterdir(), reverse=True)):
            chunk.rename(chunk.with_name(f"{prefix}{place}"))
        assert list(jaxpure.load_run(tmp_path).records("evaluate").purifier) == ["blur", "blur", "none", "none"]
