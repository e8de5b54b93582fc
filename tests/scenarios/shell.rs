//! `gpuguard shell`: working as the job does.

use gpuguard_lab::{Node, Terminal, gpus, quote};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(it_has_the_jobs_directory_and_environment).both_modes().quick_on_v1(),
        scenario!(a_job_that_runs_nothing_leaves_the_environment).full_only(),
    ]
}

const SCRIPT: &str = "#!/bin/bash
mkdir -p project/bin; cd project
sleep 3000 &
printf '#!/bin/sh\\necho from the module\\n' >bin/tool; chmod +x bin/tool
module() { echo a function; }; export -f module
export PATH=$PWD/bin:$PATH TOKEN=secret-of-hers RANK=3 MASTER_ADDR=far CUDA_VISIBLE_DEVICES=5,6 TERM=old
sleep 7105";

fn it_has_the_jobs_directory_and_environment(node: &Node) {
    node.undo_later("rm -rf /home/alice/project");
    node.start("bob", gpus(5).named("his"));
    let submit =
        format!("sbatch --parsable -J train --gres=gpu:2 -o /dev/null <<<{}", quote(SCRIPT));
    let job = node.user("alice", &submit).ok();
    node.wait_for("pgrep -fx 'sleep 7105'");
    let look = "echo $PWD $(tool) $(module) $TOKEN $(gpus) $CUDA_VISIBLE_DEVICES $(env | grep -E '^(SLURM|RANK|MASTER)' | grep -v ^SLURM_CONF= | sort)";
    let expected = format!(
        "/home/alice/project from the module a function secret-of-hers 5,6 0,1 SLURM_JOB_GPUS=5,6 SLURM_JOB_ID={job}"
    );
    let run =
        |job: &str| node.ssh("alice", &format!("gpuguard shell {job} -- bash -c {}", quote(look)));
    assert_eq!(run("").quiet(), expected);
    assert_eq!(node.ssh("alice", "echo $PWD $TOKEN").quiet(), "/home/alice");

    // The login itself now lands in another job.
    node.start("alice", gpus(1).named("eval"));
    assert_eq!(run("train").quiet(), expected);
    assert_eq!(node.ssh("alice", "gpuguard shell train -- sh -c 'exit 7'").status, 7);
    let mut terminal = Terminal::open(node, &["alice@node", "TERM=new gpuguard shell train"]);
    assert_eq!([terminal.answer(look), terminal.answer("echo $TERM")], [&*expected, "new"]);

    node.ssh("bob", &format!("gpuguard shell {job} -- true")).refused("is not one of your jobs");
    node.root("! grep -rs secret-of-hers /run/gpuguard /var/lib/gpuguard");
}

fn a_job_that_runs_nothing_leaves_the_environment(node: &Node) {
    node.record(&node.allocate("alice", gpus(1)));
    let run = node.ssh("alice", "OWN=1 gpuguard shell -- printenv OWN CUDA_VISIBLE_DEVICES");
    assert!(run.stderr.contains("runs nothing on this node, so you keep your own"), "{run:?}");
    assert_eq!(run.ok(), "1\n0");
}
