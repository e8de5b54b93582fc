//! A failure that passes needs nobody to restart slurmd, and no failure holds up slurmd or a job.

use gpuguard_lab::{Cluster, Node, gpus, slurm_job};

use crate::layouts::{amd, two_types};
use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let with_a_library = |scenario: Scenario| scenario.on(amd).only(|cell| cell.detects("rsmi"));
    vec![
        scenario!(a_jobs_end_needs_neither_its_record_nor_its_stepd).constrained_or_not(),
        scenario!(a_reconfigure_while_run_is_full).full_only(),
        with_a_library(scenario!(a_slow_driver_holds_up_neither_slurmd_nor_a_job))
            .quick_on_v1()
            .constrained_or_not(),
        with_a_library(scenario!(a_second_try_does_not_read_an_edit)).full_only(),
        scenario!(a_controller_that_was_silent_is_asked_again).on(two_types).full_only(),
        scenario!(a_stuck_holder_of_the_lock_stops_no_job).full_only(),
        scenario!(an_array_of_48_starts_with_48_records).full_only(),
        scenario!(a_slurmd_that_detaches_is_cared_for_too)
            .on(detaching)
            .only(|cell| !cell.at_least("24.11"))
            .full_only(),
    ]
}

fn a_jobs_end_needs_neither_its_record_nor_its_stepd(node: &Node) {
    node.undo_later("scancel -p gpu; await no_jobs; remove_job_cgroups");
    let filters = node.root("job_filters");
    let job = node.start("alice", gpus(2)).id;
    node.ssh("alice", "setsid sleep 7006 &>/dev/null </dev/null &").ok();
    let stepd = &node.record(&job)["supervisor"]["pid"];
    node.root(&format!(
        "kill -KILL {stepd}; await '[ ! -e /proc/{stepd}/exe ]'; truncate -s 9 /run/gpuguard/jobs/1000/{job}.json; pgrep -fx 'sleep 7006'"
    ));
    assert!(node.cell().v1 || node.root("job_filters") != filters);
    node.end_jobs();
    assert_eq!(node.root("pgrep -fx 'sleep 7006' || ls /run/gpuguard/jobs"), "");
    node.wait_for(&format!("[ \"$(job_filters)\" = '{filters}' ] && ! ls -d /sys/fs/cgroup/devices/gpuguard/job_{job}_*"));
}

fn a_reconfigure_while_run_is_full(node: &Node) {
    node.undo_later(crate::faults::EMPTY_RUN);
    node.root(&format!(
        "exec 3</run/gpuguard/inventory.json; {}; : >/var/log/slurm/slurmd.log; scontrol reconfigure
         await 'grep -q \"inventory.json: No space left\" /var/log/slurm/slurmd.log'",
        crate::faults::FILL_RUN
    ));
    node.root(&format!(
        "{}; await '[ -e /run/gpuguard/inventory.json ]'",
        crate::faults::EMPTY_RUN
    ));
    node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "0 cuda=0");
}

/// On v1 a denial of the whole major, which is how /dev/dri is closed, could not be taken back.
fn a_slow_driver_holds_up_neither_slurmd_nor_a_job(node: &Node) {
    node.undo_later("rm -f /run/lab/out/driver-hangs; await_slurmd");
    node.root("touch /run/lab/out/driver-hangs; systemctl restart slurmd");
    node.start("alice", gpus(1));
    let before = node.ssh("alice", "gpus");
    assert!(before.stderr.contains("because slurmd did not report"), "{before:?}");
    node.root(
        "pgrep -f '^slurmd.* -G'; rm /run/lab/out/driver-hangs
         await '! grep -q \"did not report\" /run/gpuguard/jobs/1000/*'",
    );
    assert_eq!([before.ok(), node.ssh("alice", "gpus").quiet()], ["none", "card1,renderD129"]);
}

fn a_second_try_does_not_read_an_edit(node: &Node) {
    node.taint();
    node.root("touch /run/lab/out/driver-crashes; systemctl restart slurmd; await_slurmd");
    assert!(node.try_root("gpuguard doctor").stdout.contains("PROBLEM idx-map"));
    node.root(
        ": >/var/log/slurm/slurmd.log; echo Name=gpu Type=mi250 File=/dev/dri/renderD128 >>/etc/slurm/gres.conf; rm /run/lab/out/driver-crashes
         await 'grep -q \"have changed since slurmd loaded\" /var/log/slurm/slurmd.log'; [ ! -e /run/gpuguard/inventory.json ]
         sed -i /renderD128/d /etc/slurm/gres.conf; await '[ -e /run/gpuguard/inventory.json ]'",
    );
    node.start("alice", gpus(1));
    assert_eq!(node.ssh("alice", "gpus").quiet(), "card1,renderD129");
}

fn a_controller_that_was_silent_is_asked_again(node: &Node) {
    let scontrol = node.slurms("scontrol");
    node.undo_later(&format!("chmod +x {scontrol}"));
    node.root(&format!("chmod -x {scontrol}"));
    let job = node.start("bob", slurm_job("--gres=gpu:big:1,gpu:small:1"));
    let login = node.ssh("bob", "gpus");
    assert!(
        login.stderr.lines().count() == 1
            && login.stderr.contains("because the Slurm controller did not say"),
        "{login:?}"
    );
    let certain = login.ok();
    assert!(["0", "4"].contains(&certain.as_str()));

    // A second try that fails too takes nothing away.
    node.root(": >/var/log/slurm/slurmd.log; await 'grep -q \"gpuguard: cannot run.*scontrol\" /var/log/slurm/slurmd.log'");
    assert_eq!(node.ssh("bob", "gpus").ok(), certain);

    node.root(&format!(
        "chmod +x {scontrol}; await '! grep -q \"did not say\" /run/gpuguard/jobs/1001/*'"
    ));
    assert_eq!(node.view("bob"), "0,4 cuda=0,1");
    assert_eq!(node.record(&job.id)["steps"]["batch"]["gpus"], serde_json::json!([0, 4]));
}

fn a_stuck_holder_of_the_lock_stops_no_job(node: &Node) {
    node.undo_later("pkill -fx 'sleep 7007' || true");
    // The kernel lists a waiter that sleeps, and none that polls.
    let job = node.root(
        "lock=/run/gpuguard/private/1000.lock; install -d -m 700 ${lock%/*}; flock -F $lock sleep 7007 &>/dev/null </dev/null &
         await 'pgrep -fx \"sleep 7007\"' >/dev/null
         job=$(as alice sbatch --parsable --gres=gpu:1 -o /run/lab/out/job --wrap 'echo started; exec sleep 3000')
         await \"grep -q -- '-> FLOCK.*:$(stat -c %i $lock) ' /proc/locks\"; await '[ -s /run/lab/out/job ]'
         pkill -fx 'sleep 7007'; echo $job",
    );
    node.record(&job);
    assert_eq!(node.view("alice"), "0 cuda=0");
}

fn an_array_of_48_starts_with_48_records(node: &Node) {
    let counts = node.root(
        ": >/var/log/slurm/slurmd.log; as alice sbatch -Q --array=1-48 --mem=20 -o /run/lab/out/task%a --wrap 'echo; exec sleep 3000'
         has() { [ $(cat /run/lab/out/task* 2>/dev/null | wc -l) -ge $1 ]; }; await 'has 1'; await 'has 24'; await 'has 48'
         squeue -h -t R | wc -l; grep -l '\"batch\"' /run/gpuguard/jobs/1000/*.json | wc -l; grep 'error: gpuguard' /var/log/slurm/slurmd.log || true",
    );
    assert_eq!(counts, "48\n48");
}

fn detaching(_: gpuguard_lab::Cell) -> Cluster {
    let drop_in = "[Service]\nType=forking\nPIDFile=/run/slurmd.pid\nExecStart=\nExecStart=/usr/sbin/slurmd\n";
    let machine = gpuguard_lab::write("/run/systemd/system/slurmd.service.d/zz-lab.conf", drop_in);
    Cluster { machine: machine + "systemctl daemon-reload", ..Cluster::default() }
}

fn a_slurmd_that_detaches_is_cared_for_too(node: &Node) {
    node.taint();
    node.undo_later("rm /run/systemd/system/slurmd.service.d/zz-lab.conf; systemctl daemon-reload");
    let job = node.start("alice", gpus(1)).id;
    node.record(&job);
    node.root(&format!("! grep -az -- -D /proc/$(systemctl show -P MainPID slurmd)/cmdline && rm /run/gpuguard/jobs/1000/{job}.json"));
    node.record(&job);
    assert_eq!(node.view("alice"), "0 cuda=0");
}
