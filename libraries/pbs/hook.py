"""gpuguard's hook for PBS. It hands each event to the gpuguard command, which decides."""

import json
import os
import subprocess
from typing import Any

import pbs

PROGRAMS = ("/usr/bin/gpuguard", "/usr/local/bin/gpuguard")
# Below the hook's alarm, at which PBS would requeue the job again and again.
DEADLINE_SECONDS = 45
# A gpuguard that is too old to know PBS says that it was used wrongly.
UNKNOWN_COMMAND = 2
PASSING = "PBS will try again"


def refuse_what_pbs_would_misread(event: Any) -> None:
    """pbs_mom takes back a task's words and variables unescaped, among this hook's own answers."""
    words = [event.progname, *event.argv, *event.env]
    if (
        any("\n" in str(word) for word in words)
        or '""' in "".join(event.env)
        or '"""' in str(event.env)
    ):
        event.progname = "/bin/false"
        del event.argv[:]
        event.env.clear()
        raise ValueError("gpuguard: PBS cannot pass a line break or triple quotes to this task")


def hand_over(event: Any, program: str) -> None:
    # A user's text can change what `event` says. pbs_mom's own file still has the true lines.
    with open("/proc/self/cmdline", "rb") as file:
        own = file.read().split(b"\0")
    words = [program, "pbs-event", os.fsdecode(own[own.index(b"-i") + 1]), str(os.getppid())]
    child = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        variables, errors = child.communicate(timeout=DEADLINE_SECONDS)
    except subprocess.TimeoutExpired:
        # Nothing waits for it, since a process that is stuck in a driver may never die.
        child.kill()
        raise TimeoutError("gpuguard: it did not answer in time") from None
    said = errors.decode(errors="replace").splitlines()
    if child.returncode not in (0, UNKNOWN_COMMAND):
        raise RuntimeError(said[-1] if said else "gpuguard: it failed without a word")
    for line in said if child.returncode == 0 else []:
        pbs.logmsg(pbs.LOG_WARNING, line)
    for name, value in json.loads(variables or "{}").items():
        if value is not None or name in event.env:
            event.env[name] = value and value.replace(",", "\\,")


def main() -> None:
    event = pbs.event()
    try:
        if event.type == pbs.EXECJOB_LAUNCH:
            refuse_what_pbs_would_misread(event)
        for program in [path for path in PROGRAMS if os.path.exists(path)][:1]:
            hand_over(event, program)
    except Exception as error:
        why = " ".join(str(error).split())
        pbs.logmsg(pbs.LOG_WARNING, why)
        # The job would run unconfined. Without a hold, PBS would send it here again at once.
        if event.type in (pbs.EXECJOB_BEGIN, pbs.EXECJOB_LAUNCH):
            if not why.endswith(PASSING):
                event.job.Hold_Types = pbs.hold_types("u")
            event.job.comment = why
            event.job.rerun()
            event.reject(why)
    event.accept()


main()
