"""A real Slurm of one node, on loopback. Its two "GPUs" are stand-in device files, only to be queued for."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.support import toolchains

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=2
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000 Gres=gpu:old:1,gpu:new:1
PartitionName=gpu Nodes={host} Default=YES State=UP
PartitionName=closed Nodes={host} State=DOWN
"""


def free_ports(count):
    with ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def until(condition, what="the condition", timeout_s=120, poll_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(poll_s)
    return found


@contextmanager
def cluster(folder):
    """Yield the environment in which Slurm's commands reach it."""
    daemons = {
        name: toolchains.need(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)
        for name in ("munged", "slurmctld", "slurmd")
    }
    host = socket.gethostname().partition(".")[0]
    toolchains.need(
        socket.gethostbyname(socket.gethostname()) == "127.0.0.1", "a host name that means 127.0.0.1"
    )
    for name in ("state", "spool"):
        (folder / name).mkdir()
    settings = SETTINGS.format(host=host, ports=free_ports(2), user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(settings)
    (folder / "gres.conf").write_text("Name=gpu Type=old File=/dev/null\nName=gpu Type=new File=/dev/zero\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(1024))
    env = {"SLURM_CONF": str(folder / "slurm.conf")}

    with ExitStack() as running:
        log = running.enter_context((folder / "log").open("w"))

        def start(name, *options):
            daemon = subprocess.Popen([daemons[name], *options], env=os.environ | env, stdout=log, stderr=log)
            running.callback(daemon.wait)
            running.callback(daemon.kill)

        def ask(*command):
            return subprocess.run(command, env=os.environ | env, capture_output=True, text=True).stdout

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists, (folder / "log").read_text, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        until(lambda: ask("sinfo", "-h", "-p", "gpu", "-o", "%t") == "idle\n", (folder / "log").read_text, 60)
        try:
            yield env
        finally:
            ask("scancel", f"--user={os.getuid()}")
            until(lambda: not ask("squeue", "-h"), "the jobs to end", 30)
