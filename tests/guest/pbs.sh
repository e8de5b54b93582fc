# shellcheck shell=bash
# What lab.sh adds on a node that runs PBS. gpu01 has the server too.

PBS_HOME=/var/spool/pbs
# The stock hook takes many seconds for each event.
export AWAIT_SECONDS=300

has_v1() { [ ! -e /sys/fs/cgroup/cgroup.controllers ]; }

# The stock hook finds a card by a PCI address that exists, so the stand-ins borrow the machine's.
pbs_machine() {
    local minor=0 device
    plain_machine
    for device in /sys/bus/pci/devices/*; do
        ((minor > 7)) || nvidia_card $minor "${device##*/}" GPU-0000000$minor
        minor=$((minor + 1))
    done
}

# start_pbs PREFIX: installs it the first time.
start_pbs() {
    local is_server=0
    [ "$(hostname)" != gpu01 ] || is_server=1
    pbs_machine
    if [ ! -e /etc/pbs.conf ]; then
        printf '%s\n' PBS_SERVER=gpu01 PBS_START_{SERVER,SCHED,COMM}=$is_server PBS_START_MOM=1 \
            PBS_EXEC="$1" PBS_HOME=$PBS_HOME >/etc/pbs.conf
        # The build has the path of its machine's Python in it.
        [ -e "$1/python" ] || ln -s /usr "$1/python"
        "$1/libexec/pbs_postinstall" >/dev/null
        chmod 4755 "$1"/sbin/pbs_{iff,rcp}
        ln -sf -t /usr/local/bin "$1"/bin/*
        # shellcheck disable=SC2016 # These are pbs_mom's own words.
        printf '%s\n' '$usecp *:/ /' '$min_check_poll 5' '$max_check_poll 10' >>$PBS_HOME/mom_priv/config
        # The first start makes a database, which takes minutes under emulation.
        printf '%s\n' '[Service]' Type=forking GuessMainPID=no Delegate=yes TimeoutStartSec=0 \
            "ExecStart=$1/libexec/pbs_init.d start" "ExecStop=$1/libexec/pbs_init.d stop" >/etc/systemd/system/pbs.service
        systemctl daemon-reload
    fi
    systemctl start pbs
}

# prepare_server NODE...: as docs/pbs.md tells a site to.
prepare_server() {
    local name
    await 'qstat -B &>/dev/null'
    if ! qmgr -c 'list resource ngpus' &>/dev/null; then
        qmgr -c 'create resource ngpus type=long,flag=nh'
        sed -i 's/^resources: "/&ngpus, /' $PBS_HOME/sched_priv/sched_config
        pkill -HUP -x pbs_sched
        qmgr -c 'set server scheduler_iteration=5,job_history_enable=true,flatuid=true'
    fi
    for name; do
        pbsnodes "$name" &>/dev/null || qmgr -c "create node $name"
        qmgr -c "set node $name resources_available.ncpus=64,resources_available.ngpus=8"
    done
    if has_v1; then stock_hook true '"c 1:* rwm", "c 5:* rwm", "c 136:* rwm", "c 195:255 rwm"'; else no_stock_hook; fi
    await "[ \$(pbsnodes -a | grep -c 'state = free') = $# ]"
}

# stock_hook DEVICES ALLOWED: turns it on, with its devices true or false.
stock_hook() {
    printf '{"nvidia-smi": "/usr/local/bin/nvidia-smi", "periodic_resc_update": false, "cgroup": {"cpuacct": {"enabled": true},
        "cpuset": {"enabled": false}, "memory": {"enabled": true, "default": "600MB", "reserve_amount": "0B"},
        "devices": {"enabled": %s, "allow": [%s]}}}\n' "$1" "$2" >/var/tmp/pbs_cgroups.json
    qmgr -c 'import hook pbs_cgroups application/x-config default /var/tmp/pbs_cgroups.json'
    qmgr -c 'set hook pbs_cgroups enabled=true,alarm=300,freq=3000,fail_action=none'
    gpuguard pbs-hook | qmgr
    await "cmp -s /var/tmp/pbs_cgroups.json $PBS_HOME/mom_priv/hooks/pbs_cgroups.CF"
    await_hooks
}

no_stock_hook() {
    qmgr -c 'set hook pbs_cgroups enabled=false'
    gpuguard pbs-hook | qmgr
    # The server keeps a deleted hook until every node has dropped it.
    await "[ ! -e $PBS_HOME/server_priv/hooks/gpuguard_farewell.HK ]"
    await_hooks
}

# Returns once this node has the server's hooks.
await_hooks() {
    local hook
    await "cmp -s /usr/lib/gpuguard/pbs_hook.py $PBS_HOME/mom_priv/hooks/gpuguard.PY && ! grep -q enabled=false $PBS_HOME/mom_priv/hooks/gpuguard.HK"
    # On another node, server_priv has only what the installation left there.
    [ "$(hostname)" = gpu01 ] || return 0
    for hook in "$PBS_HOME"/server_priv/hooks/{gpuguard*,pbs_cgroups}.HK; do
        [ ! -e "$hook" ] || await "cmp -s $hook ${hook/server_priv/mom_priv}"
    done
}

submit() {
    # shellcheck disable=SC2016 # It expands in the job.
    as "$1" qsub -j oe -o /dev/null "${@:2}" <<<'echo $CUDA_VISIBLE_DEVICES >/run/lab/out/$PBS_JOBID.mask
        /usr/local/bin/gpus >/run/lab/out/$PBS_JOBID; exec sleep 3000'
}

cancel_all() {
    qselect | xargs -r qdel || true
}

no_jobs() {
    local jobs
    jobs=$(qselect) && [ -z "$jobs" ] && [ -z "$(claims)" ]
}

claims() {
    find /sys/fs/cgroup/{,*/}gpuguard-pbs -mindepth 1 -maxdepth 1 -type d -printf '%f\n' 2>/dev/null | sort -u
}

drained_nodes() {
    pbsnodes -l && ! grep 'panicked' "$PBS_HOME"/mom_logs/*
}

# attribute JOB NAME
attribute() {
    qstat -fwx "$1" | sed -n "s/^    $2 = //p"
}
