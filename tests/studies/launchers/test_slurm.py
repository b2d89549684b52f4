"""Studies on a real Slurm of one node, which the tests start on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from isoflop.cli.main import main
from isoflop.errors import UserError
from isoflop.studies.launchers.slurm import Site, submit

pytestmark = pytest.mark.slow

# Without authentication, so for tests only. cred_expire is also how long a requeued job must wait.
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MaxArraySize={array_size}
MinJobAge=3600
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes={host} Default=YES
"""


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def call(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, check=False).stdout.strip()


def wait_until(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, call("squeue", "--states=all")
        time.sleep(0.5)


def is_idle():
    return not call("squeue", "--noheader")


def field(job, name):
    return re.search(rf"\b{name}=(.*?)(?: [\w/]+=|\s*$)", call("scontrol", "show", "job", job), re.MULTILINE)[1]


@pytest.fixture(scope="module")
def cluster():
    daemons = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd")]
    if not (all(daemons) and shutil.which("sbatch") and os.geteuid() == 0):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root, slurmctld, slurmd and slurm-client")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(SETTINGS.format(host=host, ports=free_ports(2), folder=folder, array_size=3))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        for daemon in daemons:
            stack.callback(stack.enter_context(subprocess.Popen([daemon, "-D"])).terminate)
        wait_until(lambda: call("sinfo", "--noheader", "--format=%t") == "idle")
        yield


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    call("scancel", "--partition=main")
    wait_until(is_idle)


def test_a_study_runs_to_its_report(project, shape, assert_as_plain, capsys):
    settings = [f"{key}={value}" for key, value in shape.items()]
    setup = f"export ISOFLOP_COORDINATOR=127.0.0.1:{free_ports(1)[0]} SLOW_WHILE=slow-$SLURM_NTASKS"
    (project / "slow-2").touch()
    # With arrays of one task, each task does two jobs: the control's and the arm's.
    site = ["--sbatch", "pretrain.ntasks=2", "--sbatch", "time=60", "--setup", setup, "--array-size", "1"]
    assert main(["run", "mine.py", "--out", "out 100%", "--launcher", "slurm", *site, *settings, "--json"]) == 0
    launch, out = json.loads(capsys.readouterr().out), project / "out 100%"
    (project / "mine.py").write_text("raise SystemExit('edited')")
    (project / "launched_objective.py").unlink()
    (project / "launched_numbers/small.py").write_text("CLASSES = 5\n")

    def logs():
        return "".join(path.read_text() for path in sorted(Path(launch["folder"], "logs").iterdir()))

    # Once both processes are training, the time limit draws near, and Slurm sends its warning.
    task = f"{launch['jobs']['pretrain']}_0"
    wait_until(lambda: is_idle() or any(path.read_text() for path in out.glob("runs/mine-*/metrics.jsonl")))
    call("scontrol", "update", f"JobId={task}", f"TimeLimit={int(field(task, 'RunTime').split(':')[1]) + 5}")
    wait_until(lambda: is_idle() or field(task, "Restarts") == "1")
    call("scontrol", "update", f"JobId={task}", "TimeLimit=60")
    (project / "slow-2").unlink()
    wait_until(is_idle)

    assert [field(job, "JobState") for job in launch["jobs"].values()] == ["COMPLETED"] * 4, logs()
    assert (field(task, "Restarts"), field(task, "NumTasks")) == ("1", "2"), logs()
    assert 0 < int(re.search(r"resuming at step (\d+) of 60", logs())[1]) < 60
    (run,) = out.glob("runs/mine-*")
    assert len(json.loads((run / "provenance.json").read_text())["devices"]) == 2
    assert [json.loads(row)["step"] for row in (run / "metrics.jsonl").read_text().splitlines()][-1] == 60
    assert_as_plain(out)


def standing_in(cases):
    """A set-up line after which jobs run these cases of `STAGE-TASK`, and succeed at once in the others."""
    program = f"echo ran $0; case $0 in {cases} esac"
    return f"srun() {{ command srun bash -c '{program}' \"${{@: -3:1}}-$SLURM_ARRAY_TASK_ID\"; }}"


def test_errors_and_cancelled_jobs_are_not_requeued_and_the_report_comes(draft, tmp_path):
    saving = 'trap "sleep 2; echo saved; exit 143" TERM; echo training; while :; do sleep 1; done'
    site = Site({"comment": 'it\'s "a\\b" #$x'}, standing_in(f"pretrain-0) exit 1;; pretrain-1) {saving};;"))
    launch = submit(draft(jobs=7, out=tmp_path / "a \"b\" 'c' #$d"), site, dry_run=False)
    failed, cancelled, other = (f"{launch.jobs['pretrain']}_{task}" for task in range(3))
    log = launch.folder / "logs/pretrain-1.log"
    wait_until(lambda: is_idle() or (log.exists() and "training" in log.read_text()))

    again = submit(draft(jobs=1, out=tmp_path / "a \"b\" 'c' #$d", name="second"), Site({}, "exit 0"), dry_run=False)
    assert f"afterany:{launch.jobs['report']}" in field(again.jobs["prepare"], "Dependency")
    call("scancel", cancelled)
    wait_until(is_idle)

    jobs = (failed, cancelled, other, launch.jobs["report"], again.jobs["report"])
    assert [field(job, "JobState") for job in jobs] == ["FAILED", "CANCELLED", *["COMPLETED"] * 3]
    assert {field(job, "Restarts") for job in jobs} == {"0"}
    assert "saved" in log.read_text()
    assert field(other, "Comment") == site.options["comment"]


def test_nothing_waits_for_data_that_failed(draft, tmp_path):
    site = Site({}, standing_in("prepare-0) exit 1;;"))
    launch = submit(draft(out=tmp_path / "a\\b\n%j"), site, dry_run=False)
    wait_until(is_idle)
    assert [field(job, "JobState") for job in launch.jobs.values()] == ["FAILED", *["CANCELLED"] * 3]
    (log,) = launch.folder.glob("logs/*")
    assert log.name == "prepare-0.log" and "ran prepare-0" in log.read_text()  # before or after srun's own error


def test_a_refused_script_leaves_no_job_and_no_file(draft, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "main")  # must not go before the option
    with pytest.raises(UserError, match=r"finetune\.sh.*invalid partition"):
        submit(draft(), Site({"finetune.partition": "absent"}), dry_run=False)
    assert is_idle()
    assert not (tmp_path / "out").exists()
