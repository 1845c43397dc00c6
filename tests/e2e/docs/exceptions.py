"""The commands that are not run just as they stand. A pattern is sought in each command of each page."""

# test_pages.py still parses these.
NOT_RUN = {
    r"^make ": "it installs from PyPI, and CI is `make test` itself",
    r"\bpipx? install |-m venv ": "it needs PyPI; tests/e2e/test_install.py installs gate offline",
    r"^(sudo|apt-get|useradd|systemctl|journalctl) | /(etc|var|opt)/": "it needs root or systemd",
    r"^curl .*/healthz": "it asks the server that systemd has started",
    r"^GATE_\w+=\S+$": "it is a line of the file that systemd reads",
    r"\$GITHUB_PATH": "it is a line of a workflow's step",
    r"^export .*\.example\.org": "it names a server that is not there",
    r"^gh |^gate (serve|remote|plan)\b": "it needs github.com, or a server that reaches it",
    r"^gate publish (?!.*--dry-run)|^gate publish .*--commit": "it needs github.com",
    r"^gate compare main HEAD$": "the tutorial's comparisons cover it",
    r"--shard |gate merge ": "it needs two cards; tests/runners/compare/test_shortcuts.py merges shards",
    r"^gate runner$": "it waits for jobs until it is stopped",
    r"^gate .*--sanitizer |--(gate-)?backend cuda": "it needs an NVIDIA card",
    r"^python3? (-m )?benchmarks\b": "it takes minutes",
    r"^gate run .*--backend ggml-vulkan": "it takes minutes on lavapipe",
}

# These would take too long, and get further arguments.
SHORTENED = {
    r"^gate run --ggml \S+$": "-k '/silu[ and cpu'",
    r"^gate run .*--model ": "--backend ggml-cpu",
}
