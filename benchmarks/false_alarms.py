"""Sweep the corpus's correct kernels under gate alone. It takes the options of detection.py.

python benchmarks/false_alarms.py --seeds 0-49 --jobs 2 --json alarms.json
"""

import sys

from detection import main

if __name__ == "__main__":
    sys.exit(main(["--set", "correct", "--method", "gate", *sys.argv[1:]]))
