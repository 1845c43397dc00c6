"""Real git repositories of 64 commits, with merges and a stretch that does not build."""

import random
import subprocess

BROKEN = range(28, 36)
TOML = """
build = "test ! -e broken"

[[test]]
name = "unit"
command = "sh test.sh"
format = "junit"
"""
BENCH = """
[[bench]]
name = "speed"
command = "sh bench.sh"
format = "regex"
pattern = '(?P<name>\\w+) took (?P<value>\\S+) ms'
unit = "ms"
"""
# The dice are outside the repository, and each run takes the next throw.
THROW = "n=$(($(cat {dice}.next) + 1)); echo $n > {dice}.next; throw=$(sed -n ${{n}}p {dice})\n"
TEST = """
verdict=
[ -e fault ] && [ "${throw%% *}" -lt "$(cat fault)" ] && verdict="<failure message='sum is off by 0.$n'/>"
[ -e other ] && verdict="<failure message='index out of range'/>"
echo "<testsuite><testcase name='old'><failure message='always'/></testcase>"
echo "<testcase name='sum'>$verdict</testcase></testsuite>"
"""
TIMING = """
noise=${throw#* }; step=0; [ -e slow ] && step=$(cat slow)
echo "steady took $((1000 + noise / 2)) ms"; echo "matmul took $((1000 + step + noise)) ms"
"""


def parents_of(number):
    """Of every eight commits, three are on a branch, one is on main beside them, and one merges the two."""
    return {6: [number - 4], 7: [number - 1, number - 2]}.get(number % 8, [number - 1])


def history(project, *, added, toml=TOML, broken=BROKEN, temporary=None, files=None):
    """Returns 65 hashes. `added` maps a commit's number to files that it and its descendants hold.

    `temporary` maps a file to the numbers of the commits that hold it.
    """
    dice, throws = project.root.parent / "dice", random.Random(1)
    dice.write_text("".join(f"{throws.randrange(100)} {round(throws.gauss(0, 10))}\n" for _ in range(3000)))
    dice.with_suffix(".next").write_text("0")
    throw = THROW.format(dice=dice)
    lasting = [{"gate.toml": toml, "test.sh": throw + TEST, "bench.sh": throw + TIMING} | (files or {})]
    for number in range(1, 65):
        inherited = {name: text for parent in parents_of(number) for name, text in lasting[parent].items()}
        lasting.append(inherited | added.get(number, {}))
    stream = ""
    for number, tree in enumerate(lasting):
        passing = {
            name: "" for name, held in ({"broken": broken} | (temporary or {})).items() if number in held
        }
        stream += f"commit refs/heads/main\nmark :{number + 1}\n"
        stream += f"committer Test <test@example.invalid> {1_700_000_000 + number} +0000\n"
        stream += f"data <<END\nChange {number}\nEND\n"
        links = zip(("from", "merge"), parents_of(number) if number else [], strict=False)
        stream += "".join(f"{word} :{parent + 1}\n" for word, parent in links) + "deleteall\n"
        for name, text in (tree | passing | {"number": str(number)}).items():
            stream += f"M 644 inline {name}\ndata {len(text)}\n{text}\n"
    project.git("init", "--quiet", "--initial-branch=main")
    subprocess.run(["git", "fast-import", "--quiet"], cwd=project.root, input=stream, text=True, check=True)
    project.git("checkout", "--quiet", "main")
    hashes = dict(line.split()[::-2] for line in project.git("log", "--format=%H %s").split("\n"))
    return [hashes[str(number)] for number in range(65)]
