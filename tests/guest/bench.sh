# shellcheck shell=bash
# The benchmark's side on the node. Each way_* function is one thing that is timed.

# The stacks have nothing but the guard, so that little else is in the figures.
prepare() {
    # The lab boots without auditing, and libpam would start a modprobe for it in every phase.
    echo >/proc/sys/kernel/modprobe
    local user examples=/usr/share/doc/gpuguard/slurm-conf-examples
    stack() { { sed -E 's/(pam_gpuguard|pam_slurm_adopt).so/& service=*/' && printf '%s required pam_permit.so\n' auth account session; } >"/etc/pam.d/bench-$1"; }
    stack none </dev/null
    stack peer <<<'account required pam_slurm_adopt.so'
    stack account <$examples/pam-account.conf
    cat $examples/pam-{account,session}.conf | stack pam
    stack module <<<'password required pam_gpuguard.so'
    grep -v 'gpuguard[.]so' $examples/pam-account.conf | stack exemptions
    for user in alice bob; do
        echo "publickey $(cut -d' ' -f1,2 /home/$user/.ssh/id_ed25519.pub)" >/tmp/sshauth.$user
    done
}

# add_jobs USER COUNT: returns once the plugin has finished with them, names and all.
add_jobs() {
    for _ in $(seq "$2"); do as "$1" salloc --no-shell --mem=20 2>/dev/null; done
    await "[ \$(grep -L '\"name\":null' /run/gpuguard/jobs/*/*.json | wc -l) = $(squeue -h | wc -l) ]"
}

user=alice connection='10.0.2.2 50000 10.0.2.15 22'
pam() { pamtester -E "SSH_CONNECTION=$connection" "bench-$1" "$user" acct_mgmt open_session; }
# As sshd starts a command: through the user's shell, which reads .bashrc.
shell() {
    as "$user" SSH_CLIENT="$connection" SSH_CONNECTION="$connection" SSH_USER_AUTH="/tmp/sshauth.$user" \
        SSH_ORIGINAL_COMMAND=true "$@"
}

way_bare_program() { gpuguard-stopwatch nothing; }
way_floor() { gpuguard-stopwatch adopt "${socket:?}" "${stepd:?}"; }
way_child() { gpuguard-stopwatch child; }
way_bare_stack() { pam none; }
way_peer() { pam peer; }
way_pam() { pam pam; }
way_account() { pam account; }
way_module() { pam module; }
way_exemptions() { pam exemptions; }
way_bare_shell() { pam none && shell bash -c true; }
way_force_command() { pam account && shell bash -c 'exec /usr/bin/gpuguard-adopt'; }
way_pam_for_bob() { user=bob way_pam; }
way_force_command_for_bob() { user=bob way_force_command; }
way_second_shell() { pam none && shell bash -c 'exec bash -c true'; }
way_bare_true() { as alice true; }
way_pbs_attach() { as alice setsid -w pbs_attach -j "${job:?}" /bin/true; }
way_srun() { as alice srun --jobid "${job:?}" --overlap true; }

# time_once WAY: prints "WAY MICROSECONDS".
time_once() {
    # The kernel skips its wait for a cgroup move that closely follows another. Real logins do not.
    sleep 0.15
    local started=${EPOCHREALTIME/./}
    "way_$1" >/dev/null </dev/null
    echo "$1 $((${EPOCHREALTIME/./} - started))"
}

# interleave ROUNDS WAY...: each round has every way once, in a new order. A first round warms up.
interleave() {
    local round way
    for round in $(seq 0 "$1"); do
        for way in $(shuf -e "${@:2}"); do
            if ((round)); then time_once "$way"; else time_once "$way" >/dev/null; fi
            [ "$way" != srun ] || await_no_steps
        done
    done
}

# time_crowds TURNS WAY...: 7 rounds with alice's job alone, then 7 as WAY_crowded beside 31 of bob's, and so on.
time_crowds() {
    set -o pipefail
    for _ in $(seq "$1"); do
        # A new job each time, since this slurmstepd keeps a thread for each login that it has had.
        add_job
        interleave 7 "${@:2}"
        add_jobs bob 31
        interleave 7 "${@:2}" | sed 's/ /_crowded /'
        await_watchers
        cancel_all
        await no_jobs
    done
}

# srun and each slurmstepd read this anew. Only the prolog waits for a restart of slurmd.
plugin() {
    if [ "$1" = with ]; then echo 'optional /usr/lib/gpuguard/spank_gpuguard.so'; fi >/etc/slurm/plugstack.conf
}

# time_start NAME SRUN_OPTION...: prints "NAME MICROSECONDS" until the task runs.
time_start() {
    local started=${EPOCHREALTIME/./}
    echo "$1 $(($(as alice srun "${@:2}" date +%s%6N) - started))"
}

# time_launches ROUNDS: of jobs, then of steps in one job, each without the plugin and with it.
time_launches() {
    local side
    for _ in $(seq "$1"); do
        for side in $(shuf -e without with); do
            plugin "$side"
            systemctl restart slurmd
            await_slurmd
            time_start "job-$side" --gres=gpu:1
            await no_jobs
        done
    done
    plugin with
    systemctl restart slurmd
    add_job
    for _ in $(seq $((2 * $1 - 1))); do
        for side in $(shuf -e without with); do
            plugin "$side"
            time_start "step-$side" --jobid "$job" --overlap
            await_no_steps
        done
    done
    plugin with
}

# time_arrays ROUNDS: prints "SIDE MICROSECONDS" until each of 48 jobs runs its script.
time_arrays() {
    local side started count
    for _ in $(seq "$1"); do
        for side in $(shuf -e without with); do
            plugin "$side"
            systemctl restart slurmd
            await_slurmd
            install -m 666 /dev/null /run/lab/out/running
            started=${EPOCHREALTIME/./}
            as alice sbatch -Q --array=1-48 --mem=20 -o /dev/null --wrap 'echo >>/run/lab/out/running; exec sleep 3000'
            for count in 1 24 48; do await "mapfile </run/lab/out/running && ((\${#MAPFILE[@]} >= $count))"; done
            echo "$side $((${EPOCHREALTIME/./} - started))"
            scancel -u alice
            await no_jobs
        done
    done
    plugin with
    systemctl restart slurmd
}

# A step's slurmstepd outlives its srun, and would slow whatever comes next.
await_no_steps() {
    await "! pgrep -f '^slurmstepd: .[0-9]+[.][0-9]' >/dev/null"
}

add_job() {
    job=$(as alice salloc --no-shell --gres=gpu:1 2>&1 | sed -n 's/.*Granted job allocation //p')
    as alice srun --jobid "$job" --overlap true
}

# The controller's count of each request, less those of sdiag itself.
controller_requests() {
    sdiag | awk '/^\t[A-Z_]+ +\( *[0-9]+\) count:/ && !/REQUEST_STATS_INFO/ { sub(/.*count:/, ""); total += $1 } END { print total }'
}
