//! A plain ssh login lands in its owner's job, with that job's GPUs.

use std::process::Command;

use gpuguard_lab::Mode::{ForceCommand, HelperAlone, Pam};
use gpuguard_lab::{Cluster, Job, Node, Output, gpus, slurm_job};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(alice_gets_her_three_gpus)
            .modes(&[HelperAlone, ForceCommand, Pam])
            .constrained_or_not()
            .on_every_site(),
        scenario!(two_users_have_different_device_0).neutral().full_only().constrained_or_not(),
        scenario!(forged_variables_grant_nothing).quick_on_v2().helper_alone().constrained_or_not(),
        scenario!(the_newest_job_with_gpus_is_chosen)
            .neutral()
            .quick_on_v1()
            .both_modes()
            .on_every_site(),
        scenario!(an_exclusive_job_keeps_all_eight).full_only().constrained_or_not(),
        scenario!(scancel_ends_the_login_and_leaves_nothing)
            .both_modes()
            .constrained_or_not()
            .on_every_site(),
        scenario!(the_time_limit_does_too).constrained_or_not().full_only(),
        scenario!(logins_need_no_controller).full_only().constrained_or_not(),
        scenario!(a_requeue_brings_the_new_gpus)
            .quick_on_v2()
            .both_modes()
            .on_every_site()
            .constrained_or_not(),
        scenario!(shells_commands_and_file_transfers_work)
            .neutral()
            .both_modes()
            .constrained_or_not()
            .on_every_site()
            .full_only(),
        scenario!(slurms_commands_work_from_the_login).quick_on_v2(),
        scenario!(slurms_other_denials_still_hold).on(|_| Cluster {
            gres: "gpu:8,nic:1".into(),
            gres_conf: "Name=gpu File=/dev/nvidia[0-7]\nName=nic File=/dev/lab-nic\n".into(),
            settings: "GresTypes=gpu,nic".into(),
            machine: "rm -f /dev/lab-nic; node /dev/lab-nic=231:0".into(),
            ..Default::default()
        }),
    ]
}

pub fn start_bob_and_alice(node: &Node) -> [Job; 2] {
    node.start_all([("bob", gpus(5)), ("alice", gpus(3))])
}

fn alice_gets_her_three_gpus(node: &Node) {
    let [_, alice] = start_bob_and_alice(node);
    let seen = node.ssh(
        "alice",
        "gpus; env | grep -E '^(SLURM|GPUGUARD|SSH_ORIGINAL)|_DEVICE' | sort
         (unset CUDA_VISIBLE_DEVICES; gpus); CUDA_VISIBLE_DEVICES=0,1,2,3,4 gpus
         for file in nvidia0 nvidia5 nvidiactl nvidia-modeset nvidia-uvm; do head -c0 /dev/$file 2>&1 | sed 's/.*: //'; done",
    );
    // With no driver, an open that the kernel allows ends in "No such device or address".
    let allowed = "No such device or address\n".repeat(4);
    let variables =
        format!("CUDA_VISIBLE_DEVICES=0,1,2\nSLURM_JOB_GPUS=5,6,7\nSLURM_JOB_ID={}", alice.id);
    assert_eq!(
        seen.quiet() + "\n",
        format!("5,6,7\n{variables}\n5,6,7\n5,6,7\nOperation not permitted\n{allowed}")
    );
    assert_eq!(node.view("bob"), "0,1,2,3,4 cuda=0,1,2,3,4");
    assert_eq!(node.view("root"), "0,1,2,3,4,5,6,7 cuda=unset");
    assert_eq!(node.view("admin"), "0,1,2,3,4,5,6,7 cuda=unset");
}

fn two_users_have_different_device_0(node: &Node) {
    node.start_all([("bob", gpus(1)), ("alice", gpus(1))]);
    assert_eq!([node.view("bob"), node.view("alice")], ["0 cuda=0", "1 cuda=0"]);
}

fn forged_variables_grant_nothing(node: &Node) {
    let forged = "SLURM_JOB_GPUS=0,1 SLURM_STEP_GPUS=0,1";
    let submit =
        format!("{forged} sbatch --parsable -o /dev/null --wrap '{forged} srun sleep 3000'");
    let job = node.user("alice", &submit).ok();
    node.wait_for(&format!("grep -qs '\"0\":{{' /run/gpuguard/jobs/1000/{job}.json"));
    assert_eq!(node.view("alice"), "none cuda=");
    let record = node.record(&job);
    assert_eq!(
        [&record["gpus"], &record["steps"]["0"]["gpus"], &record["steps"]["batch"]["gpus"]]
            .map(ToString::to_string),
        ["[]"; 3]
    );

    let carol = node.ssh("carol", "gpus");
    carol.refused("you have no running job on this node");
    assert_eq!(carol.stderr.lines().count(), 1);
    node.wait_for(
        "journalctl -q -n 20 --facility=authpriv | grep -q 'outcome=refused user=\"carol\"'",
    );
}

fn the_newest_job_with_gpus_is_chosen(node: &Node) {
    node.start("alice", gpus(1));
    let newer = node.start("alice", gpus(2));
    node.start("alice", gpus(0));
    assert_eq!(
        node.ssh("alice", "echo $SLURM_JOB_ID$PBS_JOBID $(gpus)").quiet(),
        format!("{} 1,2", newer.id)
    );
}

fn an_exclusive_job_keeps_all_eight(node: &Node) {
    let job = node.start("alice", slurm_job("-p exclusive --gres=gpu:1"));
    let all = "0,1,2,3,4,5,6,7 cuda=0,1,2,3,4,5,6,7";
    assert_eq!(node.view("alice"), all);
    node.user(
        "alice",
        &format!("srun --jobid {} --overlap -n1 --gres=gpu:1 sleep 3000 &>/dev/null &", job.id),
    )
    .ok();
    node.wait_for(&format!("grep -qs '\"0\":{{' /run/gpuguard/jobs/1000/{}.json", job.id));
    assert_eq!(node.record(&job.id)["steps"]["0"]["gpus"].to_string(), "[0]");
    assert_eq!(node.view("alice"), all);
}

fn scancel_ends_the_login_and_leaves_nothing(node: &Node) {
    login_ends_with_job(node, |job| format!("scancel {job}"));
}

fn the_time_limit_does_too(node: &Node) {
    login_ends_with_job(node, |job| format!("scontrol update job={job} EndTime=now+1"));
}

fn login_ends_with_job(node: &Node, end: fn(&str) -> String) {
    node.root("note_leftovers");
    let job = node.start("alice", gpus(2).for_minutes(30));
    let mut login = node.ssh_in_background(
        "alice",
        "setsid nohup sleep 7001 &>/dev/null </dev/null & exec sleep 7002",
    );
    node.wait_for("[ $(pgrep -cfx 'sleep 700[12]') = 2 ]");
    let held = node.root("leftovers");
    assert!(held.contains(".json") && (node.cell().v1 || held.contains("a BPF program")), "{held}");

    node.root(&format!("{}; await no_jobs", end(&job.id)));
    assert!(!login.wait().unwrap().success());
    node.root("! pgrep -fx 'sleep 700[12]'");
    node.root("await_no_new_leftovers");
}

fn logins_need_no_controller(node: &Node) {
    start_bob_and_alice(node);
    // Until the node registers again, a restarted controller hands out GPUs with no IDX.
    node.taint();
    node.undo_later("systemctl start slurmctld; await 'scontrol ping >/dev/null'");
    node.root("systemctl stop slurmctld");
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
}

fn a_requeue_brings_the_new_gpus(node: &Node) {
    let job = node.start("alice", gpus(2)).id;
    assert_eq!(node.view("alice"), "0,1 cuda=0,1");
    node.root(&format!("requeue_and_hold {job}"));
    node.start("bob", gpus(3));
    node.root(&format!("run_again {job}"));
    assert_eq!(node.view("alice"), "3,4 cuda=0,1");
}

fn shells_commands_and_file_transfers_work(node: &Node) {
    node.start("alice", gpus(1));
    let shell = Output::of(
        node.client("ssh").args(["-tt", "alice@node"]),
        b"echo \"<$0 $(gpus)>\"; exit 7\n",
    );
    assert!(shell.status == 7 && shell.stdout.contains("<-bash 0>"), "{shell:?}");
    let command = node.ssh("alice", "echo $0; echo err >&2; exit 42");
    assert_eq!(command, Output { status: 42, stdout: "bash\n".into(), stderr: "err\n".into() });

    let directory = tempfile::tempdir().unwrap();
    let content: Vec<u8> = (0..=255).cycle().take(100_000).collect();
    std::fs::write(directory.path().join("sent"), &content).unwrap();
    let transfer = |command: &mut Command, input: &str| {
        Output::of(command.current_dir(&directory), input.as_bytes()).quiet()
    };
    transfer(node.client("scp").args(["sent", "alice@node:by-scp"]), "");
    transfer(node.client("sftp").args(["-b", "-", "alice@node"]), "rename by-scp by-sftp\n");
    let ssh = format!("ssh -F {}", node.ssh_config().display());
    transfer(
        Command::new("rsync").args([
            "-e",
            &ssh,
            "--remove-source-files",
            "alice@node:by-sftp",
            "back",
        ]),
        "",
    );
    assert!(std::fs::read(directory.path().join("back")).unwrap() == content);
}

fn slurms_commands_work_from_the_login(node: &Node) {
    node.start_all([("bob", gpus(5)), ("alice", gpus(2))]);
    let seen = node.ssh(
        "alice",
        "srun --overlap gpus; scontrol show job -d $SLURM_JOB_ID | grep -o 'IDX:[0-9-]*'
         job=$(sbatch --parsable --gres=gpu:1 -o /run/lab/out/nested --wrap 'echo $(gpus) $SLURM_JOB_GPUS $CUDA_VISIBLE_DEVICES')",
    );
    assert_eq!(seen.ok(), "5,6\nIDX:5-6");
    assert_eq!(node.root("await '[ -s /run/lab/out/nested ]'; cat /run/lab/out/nested"), "7 7 0");
}

fn slurms_other_denials_still_hold(node: &Node) {
    let [bob, _] = node.start_all([("bob", slurm_job("--gres=gpu:1,nic:1")), ("alice", gpus(1))]);
    let probe = "echo $(gpus) $([ -r /dev/lab-nic ] && echo nic)";
    // A later step makes Slurm attach its program to the job again.
    node.ssh("alice", "srun --overlap true").ok();
    assert_eq!([node.ssh("bob", probe).quiet(), node.ssh("alice", probe).quiet()], ["0 nic", "1"]);

    // Slurm 22.05 cannot take a resource from a job that has run.
    if !node.cell().at_least("24.11") {
        return;
    }
    // A killed slurmstepd leaves its cgroups, with their filters, to the job's next run.
    let (id, stepd) = (&bob.id, &node.record(&bob.id)["supervisor"]["pid"]);
    node.undo_later("scancel -p gpu; await no_jobs; remove_job_cgroups");
    node.root(&format!("kill -KILL {stepd}; requeue_and_hold {id}; run_again {id} Gres=gpu:1"));
    assert_eq!(node.ssh("bob", probe).quiet(), "0");
}
