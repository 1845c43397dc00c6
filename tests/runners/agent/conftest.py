from tests.support.agent import configure, here, slurm_env  # noqa: F401
