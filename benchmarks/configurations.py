"""Time and peak memory of the bundled smoke run on each lavapipe subgroup size.

    python benchmarks/configurations.py ICD.json [SUBGROUP_SIZE...] [--keep FOLDER]

Mesa's shader cache is off, so each figure is that of a first run.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("icd", type=Path)
    parser.add_argument("sizes", type=int, nargs="*", default=[4, 8, 16])
    parser.add_argument("--keep", type=Path, help="a folder for the run files")
    given = parser.parse_args()
    for size in given.sizes:
        driver = {
            "VK_ICD_FILENAMES": str(given.icd.resolve()),
            "LP_NATIVE_VECTOR_WIDTH": str(32 * size),
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
        with tempfile.TemporaryDirectory() as folder:
            measured = measure("run", cwd=Path(folder), env=driver, memory=True)
        print(f"subgroups of {size}: {measured}", flush=True)
        if given.keep:
            (given.keep / f"subgroups-{size}.json").write_text(json.dumps(measured.run, indent=1))
