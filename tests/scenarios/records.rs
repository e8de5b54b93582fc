//! The plugin keeps one true record for each job.

use gpuguard_lab::{Node, gpus, slurm_job};
use serde_json::json;

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(a_record_is_roots_and_only_its_owner_reads_it).quick_on_v2(),
        scenario!(concurrent_steps_come_and_go).quick_on_v1(),
        scenario!(each_array_task_has_its_own).full_only(),
        scenario!(an_allocation_with_no_step_has_one).quick_on_v1(),
        scenario!(a_slurmd_restart_keeps_them).full_only(),
    ]
}

fn a_record_is_roots_and_only_its_owner_reads_it(node: &Node) {
    let [_, job] = node.start_all([("bob", gpus(5)), ("alice", gpus(1).named("train"))]);
    let record = node.record(&job.id);
    assert_eq!(
        [&record["format"], &record["owner"], &record["name"]],
        [&json!(1), &json!(1000), &json!("train")]
    );
    assert_eq!(record["gpus"][0]["idx"], 5);
    assert_eq!(
        record["gpus"][0]["devices"],
        json!([{ "path": "/dev/nvidia5", "number": "195:5" }])
    );
    assert_eq!(record["steps"]["batch"]["gpus"], json!([5]));
    let now: u64 = node.root("date +%s%3N").parse().unwrap();
    assert!(now - record["started_ms"].as_u64().unwrap() < 600_000);

    let file = format!("/run/gpuguard/jobs/1000/{}.json", job.id);
    assert_eq!(node.root(&format!("stat -c %U:%G {file}")), "root:root");
    let rights = format!(
        "for right in r w; do [ -$right {file} ] && echo $right; done; [ ! -w /run/gpuguard/jobs/1000 ]"
    );
    assert_eq!([node.user("alice", &rights).ok(), node.user("bob", &rights).ok()], ["r", ""]);
    // Sharing Alice's group gives nothing.
    node.root(&format!("! setpriv --reuid bob --regid alice --clear-groups cat {file}"));

    // The plugin is loaded by these too, and must do nothing there.
    let traced = "strace -f -o /run/lab/out/trace -e trace=%file sbatch --test-only --wrap true 2>&1; cat /run/lab/out/trace";
    let trace = node.user("alice", traced).ok();
    assert!(
        trace.contains("spank_gpuguard.so")
            && !trace.contains("/run/gpuguard")
            && !trace.contains("gpuguard:")
    );
}

fn concurrent_steps_come_and_go(node: &Node) {
    let job = node.start("alice", slurm_job("--gres=gpu:4 -n 4")).id;
    let step =
        format!("srun --jobid {job} --exact --mem=20 -n1 --gres=gpu:1 sleep 3000 &>/dev/null &");
    // A reader's lock on the record must hold nobody up.
    let lock = format!(
        "flock /run/gpuguard/jobs/1000 flock /run/gpuguard/jobs/1000/{job}.json sleep 7003 &>/dev/null &"
    );
    node.undo_later("pkill -fx 'sleep 7003'");
    node.user("alice", &(lock + &step.repeat(4))).ok();
    let has_steps = |count: usize| {
        format!(
            "[ $(grep -o '\"[0-9]\":{{' /run/gpuguard/jobs/1000/{job}.json | wc -l) = {count} ]"
        )
    };
    node.wait_for(&has_steps(4));
    let record = node.record(&job);
    let mut gpus: Vec<String> =
        (0..4).map(|step| record["steps"][step.to_string()]["gpus"].to_string()).collect();
    gpus.sort();
    assert_eq!(gpus, ["[0]", "[1]", "[2]", "[3]"]);

    node.root(&format!("scancel {job}.0 {job}.1 {job}.3"));
    node.wait_for(&has_steps(1));
    assert_eq!(node.record(&job)["steps"]["2"], record["steps"]["2"]);
}

fn each_array_task_has_its_own(node: &Node) {
    node.user("alice", "sbatch --array=0-2 --gres=gpu:1 -o /run/lab/out/task%a --wrap 'echo $SLURM_JOB_ID $SLURM_JOB_GPUS; sleep 3000'").ok();
    let tasks = node.root("for task in 0 1 2; do await \"[ -s /run/lab/out/task$task ]\"; done; cat /run/lab/out/task?");
    assert_eq!(tasks.lines().count(), 3);
    for (job, idx) in tasks.lines().filter_map(|line| line.split_once(' ')) {
        assert_eq!(node.ssh("alice", &format!("gpuguard-adopt --job {job} gpus")).quiet(), idx);
    }
}

fn an_allocation_with_no_step_has_one(node: &Node) {
    let job = node.allocate("alice", gpus(2).named("notebook"));
    node.wait_for(&format!("grep -qs '\"name\":\"notebook\"' /run/gpuguard/jobs/1000/{job}.json"));
    assert_eq!(node.record(&job)["steps"], json!({}));
    assert_eq!(node.view("alice"), "0,1 cuda=0,1");
}

fn a_slurmd_restart_keeps_them(node: &Node) {
    let [_, job] = crate::login::start_bob_and_alice(node);
    let before = node.record(&job.id);
    node.undo_later("systemctl start slurmd");
    node.root("systemctl stop slurmd");
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
    node.root("rm /run/gpuguard/inventory.json; systemctl start slurmd; await '[ -f /run/gpuguard/inventory.json ]'");
    assert_eq!(node.record(&job.id), before);
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
}
