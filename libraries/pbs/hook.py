"""gpuguard's hook for PBS. It hands each event to the gpuguard command, which decides."""

import json
import os
import re
import subprocess
from typing import Any

import pbs

PROGRAMS = ("/usr/bin/gpuguard", "/usr/local/bin/gpuguard")
# Below the hook's alarm, at which PBS would requeue the job again and again.
DEADLINE_SECONDS = 45
# A gpuguard that is too old to know PBS says that it was used wrongly.
UNKNOWN_COMMAND = 2
PASSING = "PBS will try again"


def is_safe(variables: Any) -> bool:
    """pbs_mom takes variables back in triple quotes, unescaped, among this hook's own answers."""
    return not re.search('["\n]', "".join(variables)) and '"""' not in str(variables)


def refuse_what_pbs_would_misread(event: Any) -> None:
    if "\n" in "".join([event.progname, *event.argv]) or not is_safe(event.env):
        event.progname = "/bin/false"
        del event.argv[:]
        event.env.clear()
        raise ValueError("gpuguard: PBS cannot pass a line break or triple quotes to this task")


def hand_over(event: Any, program: str, file: str) -> None:
    words = [program, "pbs-event", file, str(os.getppid())]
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


def hold(job: Any, why: str) -> None:
    """No node can set a job's comment, so the reason goes among its variables."""
    job.Hold_Types = pbs.hold_types("u")
    if job.Variable_List and is_safe(job.Variable_List):
        job.Variable_List["GPUGUARD_REFUSAL"] = re.sub(r"[^\w .:;/\[\]-]", " ", why)


def main() -> None:
    event, starts_a_job = pbs.event(), True
    try:
        # A user's text can change all that `event` says. pbs_mom's own file has the true lines.
        with open("/proc/self/cmdline", "rb") as command_line:
            own = command_line.read().split(b"\0")
        file = os.fsdecode(own[own.index(b"-i") + 1])
        starts_a_job = bool(re.match("hook_execjob_(begin|launch)_", os.path.basename(file)))
        if event.type == pbs.EXECJOB_LAUNCH:
            refuse_what_pbs_would_misread(event)
        for program in [path for path in PROGRAMS if os.path.exists(path)][:1]:
            hand_over(event, program, file)
    except Exception as error:
        why = " ".join(str(error).split())
        pbs.logmsg(pbs.LOG_WARNING, why)
        # The job would run unconfined. Without a hold, PBS would send it here again at once.
        if starts_a_job:
            try:
                if not why.endswith(PASSING):
                    hold(event.job, why)
                event.job.rerun()
            finally:
                event.reject(why)
    event.accept()


main()
