# shellcheck shell=bash
# Functions for the scripts that the tests run as root on the node.

# On the hard site, root's umask is 077, and only the lab's own commands have Slurm in their PATH.
if [ -d /opt/slurm/bin ] && [ -e /etc/slurm.key ]; then
    gpuguard() { (umask 077 && PATH=/usr/sbin:/usr/bin exec gpuguard "$@"); }
    PATH+=:/opt/slurm/bin
fi

# as USER COMMAND...: without PAM, and outside the fence, as on a login node.
as() {
    (exec setpriv --reuid "$1" --regid "$(id -g "$1")" --init-groups \
        env -i -C "/home/$1" HOME="/home/$1" USER="$1" PATH="$PATH" "${@:2}")
}

# use_own_slurm PREFIX NOTIFIES: puts a site's build in the place of Debian's.
use_own_slurm() {
    local daemon start=(simple -D)
    ! "$2" || start=(notify --systemd)
    ln -sfn /etc/slurm "$1/etc"
    ln -sf -t /usr/bin "$1"/bin/*
    for daemon in slurmd slurmctld; do
        ln -sf -t /usr/sbin "$1/sbin/$daemon"
        printf '[Service]\nType=%s\nExecStart=\nExecStart=%s %s $%s_OPTIONS\n' "${start[0]}" "$1/sbin/$daemon" "${start[1]}" "${daemon^^}" |
            install -D -m 644 /dev/stdin /etc/systemd/system/$daemon.service.d/lab-own.conf
    done
    systemctl daemon-reload
}

# await CONDITION: fails after AWAIT_SECONDS, or 90.
await() {
    local deadline=$((SECONDS + ${AWAIT_SECONDS:-90}))
    until eval "$1"; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $1" >&2 && return 1; }
        sleep 0.3
    done
}

# submit USER OPTION...: a job that writes its GPUs to /run/lab/out/ID, and sleeps. Prints the id.
submit() {
    as "$1" sbatch --parsable -o /run/lab/out/%j "${@:2}" --wrap 'gpus; exec sleep 3000'
}

cancel_all() {
    scancel -p gpu && scancel -p exclusive
}

# It also fails if a hook has panicked.
drained_nodes() {
    sinfo -h -R && ! grep 'gpuguard: panicked' /var/log/slurm/slurmd.log
}

no_jobs() {
    local jobs
    jobs=$(squeue -h -o %i) && [ -z "$jobs" ] && ! pgrep -f '^slurmstepd: ' >/dev/null
}

# Returns once slurmd answers, and the plugin, if it is loaded, has tried to learn the GPUs.
await_slurmd() {
    await 'scontrol show slurmd &>/dev/null && [ ! -e /run/gpuguard/learning ]'
}

# terminal_is_watched JOB: whether the plugin listens for that job's end.
terminal_is_watched() {
    grep -q "_$1.4294967281$" /proc/net/unix
}

requeue_and_hold() {
    scontrol requeuehold "$1"
    await "[ \$(squeue -h -j $1 -o %t) = PD ]"
    rm "/run/lab/out/$1"
}

# run_again JOB [UPDATE]...: without Slurm's usual delay. slurmd 22.05 forgets ended runs at most every
# two seconds, and gives a run whose predecessor it still knows neither a prolog nor an extern step.
run_again() {
    await "((EPOCHSECONDS > $EPOCHSECONDS + 2))"
    scontrol update job="$1" StartTime=now "${@:2}"
    scontrol release "$1"
    await "[ -s /run/lab/out/$1 ]"
}

# node DEVICE...: stand-in device nodes, each given as PATH=MAJOR:MINOR.
node() {
    local device path number
    for device; do
        path=${device%=*} number=${device#*=}
        [ -d "${path%/*}" ] || mkdir -p "${path%/*}"
        mknod -m 666 "$path" c "${number%:*}" "${number#*:}"
    done
}

# cover DIRECTORY: puts a writable directory in the place of one of the kernel's.
cover() {
    mountpoint -q "$1" || mount -t tmpfs lab "$1"
}

# nvidia_card MINOR PCI UUID: what the driver shows for one card.
nvidia_card() {
    cover /proc/driver
    cover /sys/bus/pci/drivers
    mkdir -p "/proc/driver/nvidia/gpus/$2" "/sys/bus/pci/drivers/nvidia/$2"
    printf 'Model: \t\t A100\nGPU UUID: \t %s\nBus Location: \t %s\nDevice Minor: \t %s\n' "$3" "$2" "$1" \
        >"/proc/driver/nvidia/gpus/$2/information"
    echo 0-1 >"/sys/bus/pci/drivers/nvidia/$2/local_cpulist"
    echo "gpu $1 $2 $3 A100" >>/run/lab/gpus
}

# drm_card NUMBER PCI VENDOR: /dev/dri/cardN and its render node, with their entries in sysfs.
drm_card() {
    local entry
    cover /sys/class
    mkdir -p "/run/lab/pci/$2"
    echo "$3" >"/run/lab/pci/$2/vendor"
    for entry in "card$1=226:$1" "renderD$((128 + $1))=226:$((128 + $1))"; do
        node "/dev/dri/$entry"
        mkdir -p "/sys/class/drm/${entry%=*}"
        echo "${entry#*=}" >"/sys/class/drm/${entry%=*}/dev"
        ln -s "/run/lab/pci/$2" "/sys/class/drm/${entry%=*}/device"
    done
}

# Back to eight NVIDIA GPUs with no driver.
plain_machine() {
    while read -r source target _; do
        [ "$source" != lab ] || umount -l "$target"
    done < <(cat /proc/mounts)
    rm -rf /dev/nvidia* /dev/dri /dev/kfd /run/lab
    mkdir -p /run/lab
    systemd-tmpfiles --create /etc/tmpfiles.d/lab.conf
}

# The ids of gpuguard's device programs, apart from those of the fence.
job_filters() {
    bpftool prog show 2>/dev/null | awk -F: '/ name gpuguard / { print $1 }' |
        grep -vxFf <(bpftool cgroup tree 2>/dev/null | awk '/^\// { job = /slurmstepd/ } !job && / gpuguard/ { print $1 }') || true
}

# Whatever a job or gpuguard has left behind.
leftovers() {
    find /run/gpuguard/jobs /run/gpuguard/private -mindepth 1 ! -name '*.lock' 2>/dev/null || true
    # On v1, Slurm can leave a job's freezer cgroup by itself (docs/testing.md). The steps' below it count.
    find /sys/fs/cgroup -type d \( -name 'job_*' ! -path '*/freezer/slurm*' -o -name 'step_*' \) \
        -prune -print 2>/dev/null || true
    job_filters | sed 's/^/a BPF program, id /'
}

# What earlier scenarios left is not this one's. The check names what it finds.
note_leftovers() {
    leftovers >/var/tmp/leftovers
    dmesg -C
}

await_no_new_leftovers() {
    # slurmstepd can crash as it ends a job with an adopted process (docs/testing.md), and then leaves
    # its own cgroups. They can be removed only if they are empty, and our filter must go with them.
    if dmesg | grep -q 'slurmstepd.*segfault at 0 ip 0000000000000000'; then
        remove_job_cgroups
    fi
    await '! leftovers | grep -vxFf /var/tmp/leftovers >/var/tmp/new-leftovers' && return
    # What is below a job's cgroup tells whether a login kept it there.
    cat /var/tmp/new-leftovers >&2
    grep ^/sys /var/tmp/new-leftovers | xargs -r grep -rc --include=cgroup.procs . >&2 || true
    return 1
}

# Returns once slurmstepd has noticed the logins that have ended: each of its threads that sleeps
# between two looks at a process, in system call 230, has woken or gone.
await_watchers() {
    local stepd thread before
    for stepd in $(pgrep -f '^slurmstepd: .*extern'); do
        for thread in /proc/"$stepd"/task/*; do
            before=$(grep -s ^voluntary "$thread/status") || continue
            await "! grep -qs '^230 ' $thread/syscall || ! grep -qsx '$before' $thread/status"
        done
    done
}

# Returns once sshd is listening with its new configuration.
reload_sshd() {
    systemctl restart ssh
}

# For after a slurmstepd was killed.
remove_job_cgroups() {
    await "! find /sys/fs/cgroup -depth -type d -path '*slurm*' \( -name 'job_*' -o -path '*/step_*' -o -name 's[0-9A-Z]????????????' \) -delete 2>&1 | grep -q ."
}

# On a PBS node, that file has its own form of the functions that ask the scheduler.
# shellcheck source=/dev/null
[ ! -e /usr/local/lib/pbs.sh ] || . /usr/local/lib/pbs.sh
