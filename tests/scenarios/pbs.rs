//! What a user gets on real PBS. `make test-pbs` runs these.

use gpuguard_lab::{Job, Mode, Node, Site, Terminal, gpus, pbs_job, quote};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let on_v2 = |scenario: Scenario| scenario.only(|cell| !cell.v1);
    [
        scenario!(a_job_and_its_logins_open_exactly_its_cards).both_modes(),
        scenario!(an_interactive_job_without_gpus_ends_at_walltime),
        on_v2(scenario!(a_job_is_named_by_full_id_short_id_or_name)),
        on_v2(scenario!(the_users_commands_work).both_modes()),
        on_v2(scenario!(terminals_are_told_and_other_logins_are_charged).both_modes()),
        on_v2(scenario!(each_of_two_nodes_gives_its_share).two_nodes()),
    ]
    .map(on_pbs)
    .into()
}

pub fn on_pbs(scenario: Scenario) -> Scenario {
    scenario.only_on(&[Site::Pbs])
}

const WHERE: &str = "echo $PBS_JOBID $(gpus)";

fn short(job: &Job) -> &str {
    job.id.split('.').next().unwrap()
}

fn a_job_and_its_logins_open_exactly_its_cards(node: &Node) {
    let chunks = pbs_job("-l select=1:ncpus=1:ngpus=1+1:ncpus=0:ngpus=1 -v CUDA_VISIBLE_DEVICES=7");
    let [bob, alice] = node.start_all([("bob", gpus(3)), ("alice", chunks)]);
    let [his, hers] = [&bob, &alice].map(|job| job.batch_gpus.split(',').collect::<Vec<_>>());
    assert!(
        his.len() == 3 && hers.len() == 2 && hers.iter().all(|gpu| !his.contains(gpu)),
        "{his:?} {hers:?}"
    );
    assert_eq!(node.view("alice"), format!("{} cuda=0,1", alice.batch_gpus));
    assert_eq!(node.view("bob"), format!("{} cuda=0,1,2", bob.batch_gpus));
    node.ssh("carol", "gpus")
        .refused("you have no running job on this node, so start one with qsub");
    assert!(node.root("gpuguard doctor --prove").contains("nvidia"));

    let mask = node.root(&format!("cat /run/lab/out/{}.mask", alice.id));
    match node.cell().v1 {
        false => assert_eq!(mask, "0,1"),
        true => {
            assert_eq!(mask.matches("GPU-").count(), 2, "{mask}");
            let joined = format!(
                "grep -F /pbs_jobs.service/jobid/{} /proc/self/cgroup | cut -d: -f2 | sort",
                alice.id
            );
            assert_eq!(
                node.ssh("alice", &joined).quiet(),
                "cpu,cpuacct\ndevices\nmemory\nname=systemd"
            );
        }
    }
}

fn an_interactive_job_without_gpus_ends_at_walltime(node: &Node) {
    let work = |place: &str| {
        format!(
            "cp /bin/true built-{place} && ./built-{place} && rm built-{place} && gpus >/run/lab/out/{place}; setsid sleep 7201 &>/dev/null </dev/null &"
        )
    };
    let mut interactive = Terminal::open(node, &["alice@login"]);
    let walltime = if node.cell().v1 { 150 } else { 100 };
    interactive.press(&format!("qsub -I -l select=1:ncpus=2,walltime={walltime}\n"));
    interactive.wait_until_shown("ready");
    interactive.press(&(work("job") + "\n"));
    let mut login = Terminal::open(node, &["alice@node"]);
    login.press(&(work("login") + "\n"));
    node.wait_for("[ $(pgrep -cfx 'sleep 7201') = 2 ]");
    assert_eq!(node.root("cat /run/lab/out/{job,login}"), "none\nnone");

    let told = login.told_by_the_end();
    assert!(told[0].contains("(STDIN) reaches its time limit in "), "{told:?}");
    assert!(
        told[1].ends_with("has reached its time limit, and this login ends with it."),
        "{told:?}"
    );
    node.root("await no_jobs; ! pgrep -fx 'sleep 7201'");
}

fn a_job_is_named_by_full_id_short_id_or_name(node: &Node) {
    let [train, eval] =
        node.start_all([("alice", gpus(2).named("train")), ("alice", gpus(1).named("eval"))]);
    let array = node.root("submit alice -N sweep -J 3-4 -l select=1:ncpus=1:ngpus=1");
    let member = array.replace("[]", "[3]");
    let its_gpu = node.root(&format!(
        "cd /run/lab/out; await '[ $(ls *].gpu01 | wc -l) = 2 ]' 2>/dev/null; cat {}",
        quote(&member)
    ));
    let with =
        |variable: &str| node.ssh_with(&["-o", &format!("SetEnv={variable}")], "alice", WHERE);
    for name in [&train.id, short(&train), "train"] {
        assert_eq!(with(&format!("GPUGUARD_JOB={name}")).quiet(), format!("{} 0,1", train.id));
    }
    for name in [&*member, member.trim_end_matches(".gpu01")] {
        assert_eq!(with(&format!("GPUGUARD_JOB={name}")).quiet(), format!("{member} {its_gpu}"));
    }
    with("GPUGUARD_JOB=sweep").refused(&format!("{member} (sweep)"));
    node.user("alice", "gpuguard use eval").ok();
    assert_eq!(node.ssh("alice", WHERE).quiet(), format!("{} 2", eval.id));
    assert_eq!(with(&format!("PBS_JOBID={}", train.id)).quiet(), format!("{} 0,1", train.id));
}

fn the_users_commands_work(node: &Node) {
    let hers = |script: &str| node.user("alice", script);
    let mut said = hers("gpuguard ssh-config train --wait 2>&1 >/run/lab/out/config").ok();
    let bob = node.start("bob", gpus(7)).id;
    let script = "cd /var/tmp; export TOKEN=a,b; sleep 7202";
    let job = hers(&format!(
        "qsub -j oe -o /dev/null -N train -l select=1:ngpus=2,walltime=1:00:00 <<<'{script}'"
    ))
    .ok();
    node.wait_for(&format!("attribute {job} comment | grep -q ngpus"));
    said += &hers("gpuguard status").quiet();
    assert!(said.contains("train  queued (Insufficient amount of resource: ngpus"), "{said}");

    node.undo_later("rm -f /home/alice/.ssh/gpuguard_known_hosts");
    let waited = node.root(&format!(
        "cd /run/lab/out; as alice ssh -n -F $PWD/config train gpus >got 2>said & await 'grep -qs waiting said'; qdel {bob}; wait; cat got"
    ));
    assert_eq!(waited, "0,1");
    node.wait_for("pgrep -fx 'sleep 7202'");
    let shell = node.ssh("alice", "gpuguard shell train -- sh -c 'echo $PWD $TOKEN $PBS_JOBID $CUDA_VISIBLE_DEVICES $PBS_TASKNUM'");
    assert_eq!(shell.quiet(), format!("/var/tmp a,b {job} 0,1"));
    said += &node.ssh("alice", "gpuguard status").quiet();
    assert!(
        said.contains(&format!("Job {job} \"train\" of alice, time left "))
            && said.contains("<- you are here"),
        "{said}"
    );
    hers(&format!("gpuguard use {bob}")).refused("is not one of your jobs");

    said += &node.root("gpuguard strays; gpuguard doctor --prove; gpuguard setup; gpuguard --help; systemctl cat gpuguard-fence");
    assert!(
        said.contains("No process holds a GPU") && !said.to_lowercase().contains("slurm"),
        "{said}"
    );
}

fn terminals_are_told_and_other_logins_are_charged(node: &Node) {
    let [job, his] =
        node.start_all([("alice", gpus(1).named("run")), ("admin", gpus(1))]).map(|job| job.id);
    let mut exempt = Terminal::open(node, &["admin@node"]);
    exempt.wait_until_told(&format!("you are outside your job {his}"));
    if node.mode() == Mode::ForceCommand {
        assert_eq!(exempt.answer("gpuguard shell -- gpus"), "1");
    }
    let terminal = Terminal::open(node, &["alice@node"]);
    let mut busy = node.ssh_in_background(
        "alice",
        "while :; do timeout 1 sh -c 'while :; do :; done'; sleep 2; done",
    );
    node.wait_for(&format!("[[ $(attribute {job} resources_used.cput) > 00:00:04 ]]"));
    node.root(&format!("qdel {job}"));
    assert_eq!(
        terminal.told_by_the_end(),
        [format!("job {job} (run) was cancelled, and this login ends with it.")]
    );
    assert!(!busy.wait().unwrap().success());
    assert_eq!(exempt.told().len(), 1);
}

fn each_of_two_nodes_gives_its_share(node: &Node) {
    let peer = node.peer.as_deref().unwrap();
    node.root("submit bob -l select=1:ngpus=4:host=gpu02");
    peer.wait_for("grep -qsx 0,1,2,3 /run/lab/out/*");
    let look = "sh -c 'echo $(hostname) $PBS_JOBID $(/usr/local/bin/gpus) $CUDA_VISIBLE_DEVICES'";
    let script = format!(
        "cd /run/lab/out; pbsdsh -n 1 -- /bin/{look} >task; until [ -e go ]; do sleep 1; done; ssh gpu02 {} >login; exec sleep 3000",
        quote(look)
    );
    let select = "select=1:ngpus=1:host=gpu01+1:ngpus=2:host=gpu02";
    let job = node
        .user(
            "alice",
            &format!("qsub -j oe -o /run/lab/out/wide -k oed -l {select} <<<{}", quote(&script)),
        )
        .ok();
    peer.record(&job);
    // Without the calling job's hint, a login would go to this one.
    let newer = node.root("submit alice -l select=1:ngpus=1:host=gpu02");
    peer.record(&newer);
    let seen = node.root("cd /run/lab/out; touch go; await '[ -s login ]'; cat wide task login");
    assert_eq!(seen, format!("gpu02 {job} 4,5 0,1\ngpu02 {job} 4,5 0,1"));
    assert_eq!([node.view("alice"), peer.view("alice")], ["0 cuda=0", "6 cuda=0"]);
    node.end_jobs();
    peer.wait_for("no_jobs");
}
