import shutil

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


def altered(path, **facts):
    case = saved.load(path)
    failed_in = case.origin.failed_in.model_copy(update=facts) if facts else None
    origin = case.origin.model_copy(update={"failed_in": failed_in})
    return saved.save(path.parent, saved.SavedCase(origin, case.inputs))


def test_a_replay_says_where_the_case_failed_and_what_differs_here(project):
    before, broken = commit_with(project, "0"), commit_with(project, "1.5")
    path = project.root / project.run().run["results"][0]["failure"]["file"]

    same = project.gate("replay", path)
    assert same.code == 1 and f"at commit {broken}." in same.out and "differs" not in same.out, same

    fixed = commit_with(project, "0.0000")
    after = project.gate("replay", path)
    assert f"{fixed} here, {broken} where it failed" in after.out and "no fix" not in after.out, after

    project.git("checkout", "--quiet", before)
    earlier = project.gate("replay", path)
    assert earlier.code == 0 and "may never have had the fault" in earlier.out, earlier

    elsewhere = project.gate("replay", altered(path, driver="NVIDIA 615.71"))
    assert "NVIDIA 615.71 where it failed" in elsewhere.out and "shows no fix" in elsewhere.out, elsewhere
    assert "does not say where it failed" in project.gate("replay", altered(path)).out

    (project.root / "gate_suite.py").unlink()
    outside = project.gate("replay", shutil.move(path, project.root))
    assert outside.code == 2 and "in a clone of the project" in outside.err, outside
