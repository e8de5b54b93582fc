//! When things break: a confined shell or a clear refusal, no harm to jobs, and root gets in.
//! After every scenario the runner also checks that no node is drained.

use gpuguard_lab::{Cluster, Job, Node, gpus};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let slow_epilog = |_| Cluster::holding_in("epilog");
    vec![
        scenario!(a_frozen_stepd).quick_on_v2().both_modes().on_every_site(),
        scenario!(a_killed_stepd).quick_on_v1().both_modes().constrained_or_not(),
        scenario!(a_full_run).full_only().both_modes(),
        scenario!(a_truncated_record_or_a_later_format).quick_on_v1().both_modes(),
        scenario!(a_failed_move_or_a_missing_filter).both_modes().unconstrained(),
        scenario!(a_suspended_job_and_a_stopped_slurmd).full_only().both_modes(),
        scenario!(a_login_during_the_epilog).both_modes().on(slow_epilog).full_only(),
        scenario!(a_login_to_a_job_that_is_ending).full_only().both_modes(),
    ]
}

fn stepd_of(node: &Node, job: &Job) -> String {
    node.record(&job.id)["supervisor"]["pid"].to_string()
}

#[track_caller]
fn assert_unharmed(node: &Node, job: &Job) {
    assert_eq!(node.root(&format!("squeue -h -j {} -o %t", job.id)), "R");
    assert_eq!(node.ssh("root", "id -u").ok(), "0");
}

fn a_frozen_stepd(node: &Node) {
    let [_, job] = start_bob_and_alice(node);
    let stepd = stepd_of(node, &job);
    node.undo_later(&format!("kill -CONT {stepd}"));
    node.root(&format!("kill -STOP {stepd}"));
    node.ssh("alice", "gpus").refused("Slurm is not answering for job");
    assert_eq!(node.view("bob"), "0,1,2,3,4 cuda=0,1,2,3,4");
    assert_unharmed(node, &job);
    node.root(&format!("kill -CONT {stepd}"));
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
}

fn a_killed_stepd(node: &Node) {
    let older = node.start("alice", gpus(1));
    let newer = node.start("alice", gpus(2));
    let kill = |job: &Job| {
        node.root(&format!("kill -KILL {0}; await '[ ! -e /proc/{0}/exe ]'", stepd_of(node, job)))
    };
    // Nobody is left to remove Slurm's own cgroups, and on v2 our filter goes with them.
    node.undo_later("scancel -u alice; await no_jobs; remove_job_cgroups");
    let mut login = node.ssh_in_background("alice", "exec sleep 7005");
    node.wait_for("pgrep -fx 'sleep 7005'");
    kill(&newer);
    assert_eq!(node.view("alice"), "0 cuda=0");
    kill(&older);
    node.ssh("alice", "gpus").refused("is no longer running on this node");
    assert_unharmed(node, &newer);
    node.end_jobs();
    assert_eq!(node.root("ls /run/gpuguard/jobs; ! pgrep -fx 'sleep 7005'"), "");
    assert!(!login.wait().unwrap().success());
}

pub const FILL_RUN: &str = "mount -o remount,size=$(($(df --output=used /run | tail -1) + 256))k /run; ! cat /dev/zero >/run/filler";
pub const EMPTY_RUN: &str = "rm -f /run/filler; mount -o remount,size=300M /run";

fn a_full_run(node: &Node) {
    let earlier = node.start("bob", gpus(1));
    node.undo_later(EMPTY_RUN);
    node.root(FILL_RUN);
    let id = node
        .user(
            "alice",
            "sbatch --parsable --gres=gpu:1 -o /var/tmp/full%j --wrap 'echo started; sleep 3000'",
        )
        .ok();
    node.root(&format!("await '[ -s /var/tmp/full{id} ]'; rm /var/tmp/full{id}; grep -q 'error: gpuguard: .*No space left' /var/log/slurm/slurmd.log"));
    node.ssh("alice", "gpus").refused("you have no running job");
    assert_eq!(node.ssh("bob", "gpus").ok(), "0");
    assert_unharmed(node, &earlier);

    node.root(EMPTY_RUN);
    node.record(&id);
    assert_eq!(node.view("alice"), "1 cuda=0");
}

fn a_truncated_record_or_a_later_format(node: &Node) {
    let job = node.start("alice", gpus(1));
    let record = format!("/run/gpuguard/jobs/1000/{}.json", job.id);
    node.pause_slurmd();
    for (damage, cause) in [
        ("sed -i 's/\"format\":1/\"format\":2/'", "it has format 2"),
        ("truncate -s 100", "it is damaged"),
    ] {
        node.root(&format!("{damage} {record}"));
        node.ssh("alice", "gpus").refused("the record of your job cannot be read");
        node.wait_for(&format!(
            "journalctl -q -n 20 --facility=authpriv | grep -q 'outcome=refused.*{cause}'"
        ));
    }
    node.resume_slurmd();
    assert_eq!(
        node.user("alice", &format!("srun --jobid {} --overlap echo step", job.id)).ok(),
        "step"
    );
    assert_unharmed(node, &job);
    node.wait_for(&format!("grep -q steps {record}"));
    assert_eq!(node.view("alice"), "0 cuda=0");
}

fn a_failed_move_or_a_missing_filter(node: &Node) {
    let [_, job] = start_bob_and_alice(node);
    let record = format!("/run/gpuguard/jobs/1000/{}.json", job.id);
    // To the login, a record of another cgroup is a move that did not happen.
    node.root(&format!("sed -i 's/step_extern/step_other/' {record}"));
    node.ssh("alice", "gpus").refused("could not be confined");
    node.root(&format!("sed -i 's/step_other/step_extern/' {record}"));
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");

    // A file that gives some other error has not been shown to be closed.
    node.undo_later("rm /dev/nvidia1; node /dev/nvidia1=195:1");
    node.root("ln -sfn nvidia1 /dev/nvidia1");
    node.ssh("alice", "gpus").refused("could not be confined");
    node.root("rm /dev/nvidia1");
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
    node.root("node /dev/nvidia1=195:1");

    node.root(&match node.cell().v1 {
        true => format!("echo 'c 195:0 rw' | tee /sys/fs/cgroup/devices/gpuguard/job_{}_*/devices.allow", job.id),
        false => {
            let cgroup = format!("/sys/fs/cgroup{}", node.record(&job.id)["cgroups"]["adopted"][0]["path"].as_str().unwrap());
            format!("bpftool cgroup detach {cgroup} device id $(bpftool cgroup show {cgroup} | awk '/gpuguard/ {{ print $1 }}')")
        }
    });
    node.ssh("alice", "gpus").refused("could not be confined");
    node.wait_for("journalctl -q -n 20 --facility=authpriv | grep -q '/dev/nvidia0 is still open'");
    assert_unharmed(node, &job);
}

fn a_suspended_job_and_a_stopped_slurmd(node: &Node) {
    let job = node.start("alice", gpus(1));
    let is_frozen = "grep -qsxE '1|FROZEN' /dev/null $(find /sys/fs/cgroup -path '*step_extern*' \\( -name cgroup.freeze -o -name freezer.state \\))";
    node.root(&format!("scontrol suspend {}", job.id));
    node.wait_for(is_frozen);
    node.ssh("alice", "gpus").refused("is suspended");
    node.root(&format!("scontrol resume {}", job.id));
    node.wait_for(&format!("! {is_frozen}"));

    node.undo_later("systemctl start slurmd");
    node.root("systemctl stop slurmd");
    assert_eq!(node.view("alice"), "0 cuda=0");
    assert_unharmed(node, &job);
}

fn a_login_during_the_epilog(node: &Node) {
    let job = node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "0 cuda=0");
    node.undo_later("rm -f /run/lab/out/hold");
    node.root(&format!(
        "touch /run/lab/out/hold; scancel {}; await '[ -e /run/lab/out/epilog ]'",
        job.id
    ));
    node.ssh("alice", "gpus").refused("you have no running job");
    assert_eq!(node.ssh("root", "id -u").ok(), "0");
}

/// The batch script ignores SIGTERM, so the job stays ending until it is killed.
fn a_login_to_a_job_that_is_ending(node: &Node) {
    let script = "trap \"echo >/run/lab/out/told\" TERM; echo started; while [ ! -e /run/lab/out/leave ]; do sleep 0.5; done";
    let id = node
        .user(
            "alice",
            &format!("sbatch --parsable --gres=gpu:1 -o /run/lab/out/job --wrap '{script}'"),
        )
        .ok();
    node.undo_later("touch /run/lab/out/leave");
    node.wait_for("[ -s /run/lab/out/job ]");
    assert_eq!(node.view("alice"), "0 cuda=0");
    node.root(&format!("scancel {id}; await '[ -s /run/lab/out/told ]'"));
    // Some releases end the extern step at once, and with it the record.
    let login = node.ssh("alice", "gpus");
    let is_gone =
        login.stderr.contains("no running job") || login.stdout.contains("no running job");
    login.refused(&if is_gone { "no running job".into() } else { format!("job {id} is ending") });
    assert_eq!(node.root(&format!("squeue -h -j {id} -o %t")), "CG");
}
