import re
import shutil

import pytest

from gate.engine.cases import saved

SUITE = """
import numpy as np

import gate


@gate.kernel(op="silu", backend="cpu")
def mine(case, x, out):
    out[:] = x / (1 + np.exp(np.minimum(-x, 80))) + {}
"""


def commit_with(project, error):
    project.write("gate_suite.py", SUITE.format(error))
    return project.commit()[:12]


def altered(path, **changes):
    case = saved.load(path)
    failed_in = case.origin.failed_in.model_copy(update=changes) if changes else None
    origin = case.origin.model_copy(update={"failed_in": failed_in})
    return saved.save(path.parent, saved.SavedCase(origin, case.inputs))


def remarks(ran, failed_in, **commits):
    """The lines on where the case failed and what differs here, without this machine's names."""
    names = {failed_in.card: "CARD", failed_in.driver: "DRIVER"} | {
        sha: name for name, sha in commits.items()
    }
    text = ran.out
    for name, placeholder in names.items():
        text = text.replace(name, placeholder)
    return re.sub(r"out\[.*", "...", text)


@pytest.mark.slow
def test_a_replay_says_where_the_case_failed_and_what_differs_here(project, snapshot):
    before, broken = commit_with(project, "0"), commit_with(project, "1.5")
    path = project.root / project.run().run["results"][0]["failure"]["file"]
    failed_in = saved.load(path).origin.failed_in

    same = project.gate("replay", path)
    fixed = commit_with(project, "0.0000")
    after = project.gate("replay", path)
    project.git("checkout", "--quiet", before)
    earlier = project.gate("replay", path)
    elsewhere = project.gate("replay", altered(path, driver="NVIDIA 615.71"))
    unrecorded = project.gate("replay", altered(path))

    replays = {"same": same, "fixed": after, "earlier": earlier, "other driver": elsewhere, "old": unrecorded}
    assert [ran.code for ran in replays.values()] == [1, 0, 0, 0, 0]
    for name, ran in replays.items():
        assert remarks(ran, failed_in, BEFORE=before, BROKEN=broken, FIXED=fixed) == snapshot(name=name)

    (project.root / "gate_suite.py").unlink()
    outside = project.gate("replay", shutil.move(path, project.root))
    assert outside.code == 2
    assert "--suite" in outside.err
