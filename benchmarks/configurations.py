"""Time and peak memory of the bundled smoke run on each lavapipe subgroup size.

    python benchmarks/configurations.py ICD.json [SUBGROUP_SIZE...]

Mesa's shader cache is off, so each figure is that of a first run.
"""

import sys
import tempfile
from pathlib import Path

from measuring import measure

if __name__ == "__main__":
    for size in map(int, sys.argv[2:] or [4, 8, 16]):
        driver = {
            "VK_ICD_FILENAMES": str(Path(sys.argv[1]).resolve()),
            "LP_NATIVE_VECTOR_WIDTH": str(32 * size),
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
        with tempfile.TemporaryDirectory() as folder:
            print(
                f"subgroups of {size}: {measure('run', cwd=Path(folder), env=driver, memory=True)}",
                flush=True,
            )
