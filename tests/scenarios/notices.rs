//! The lines that a terminal gets, and that nothing else does.

use gpuguard_lab::{Cluster, Mode, Node, Output, Terminal, gpus, slurm_job};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let preempting = |_| Cluster {
        settings: "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n\
            PartitionName=urgent Nodes=ALL PriorityTier=9"
            .into(),
        ..Cluster::default()
    };
    vec![
        scenario!(a_terminal_is_told_why_its_job_ends).both_modes().on_every_site(),
        scenario!(a_stopped_terminal_and_a_new_slurmd_change_nothing).both_modes().full_only(),
        scenario!(a_time_limit_is_announced_unless_it_was_extended).both_modes().full_only(),
        scenario!(a_preempted_job_says_so).on(preempting).modes(&[Mode::Pam]).full_only(),
        scenario!(an_exempt_account_is_told_that_it_is_outside).both_modes().full_only(),
        scenario!(a_job_that_waits_or_has_ended_is_no_typo).full_only(),
    ]
}

const LISTENERS: &str = "/var/lib/slurm/slurmd/*.4294967281";

/// A terminal in `user`'s newest job, once slurmd has noticed it.
fn watched(node: &Node, user: &str, job: &str) -> Terminal {
    let terminal = Terminal::open(node, &[&format!("{user}@node")]);
    node.wait_for(&format!("terminal_is_watched {job}"));
    terminal
}

fn closing(job: &str, what: &str) -> String {
    format!("job {job} {what}, and this login ends with it.")
}

fn a_terminal_is_told_why_its_job_ends(node: &Node) {
    let job = node.start("alice", gpus(1).named("a\x1b[2J\nb")).id;
    let terminal = watched(node, "alice", &job);
    let mut ssh = node.client("ssh");
    ssh.args(["alice@node", "echo only this; exec sleep 7103"]);
    // Not a scoped thread, for which a failed assertion would wait as long as the job runs.
    let command = std::thread::spawn(move || Output::of(&mut ssh, &[]));
    node.wait_for("pgrep -fx 'sleep 7103'");
    // Neither of these is the job's end, and Slurm's own commands go on working.
    let listed = node.user("alice", &format!("scancel -s CONT {job} && scontrol listpids {job} $(ls /var/lib/slurm/slurmd | sed -n 's/_{job}.4294967292//p')"));
    let is_the_hard_sites = |line: &str| line.contains("Ignoring ControlMachine");
    assert!(listed.status == 0 && listed.stderr.lines().all(is_the_hard_sites), "{listed:?}");
    assert_eq!(terminal.told(), [""; 0]);
    node.root(&format!("scancel {job}"));
    let command = command.join().unwrap();
    assert_eq!(
        terminal.told_by_the_end(),
        [closing(&format!("{job} (a\\u{{1b}}[2J\\nb)"), "was cancelled")]
    );
    assert!(command.stdout == "only this\n" && !command.stderr.contains("gpuguard"), "{command:?}");

    let job = node.user("bob", "sbatch --parsable -J short -o /run/lab/out/%j --wrap 'echo; until [ -e /run/lab/out/stop ]; do sleep 0.5; done'").ok();
    node.wait_for(&format!("[ -s /run/lab/out/{job} ]"));
    let terminal = watched(node, "bob", &job);
    node.root("touch /run/lab/out/stop");
    assert_eq!(terminal.told_by_the_end(), [closing(&format!("{job} (short)"), "has finished")]);
    node.wait_for(&format!("no_jobs && ! ls {LISTENERS}"));
}

fn a_stopped_terminal_and_a_new_slurmd_change_nothing(node: &Node) {
    let job = node.start("alice", gpus(1).named("run")).id;
    let (terminal, mut stopped) = (watched(node, "alice", &job), watched(node, "alice", &job));
    stopped.press("cat; yes\n");
    node.wait_for("pgrep -xu alice cat");
    // Ctrl-S, and then the end of cat's input.
    stopped.press("\x13\x04");
    node.wait_for("pgrep -x yes");

    let is_listening = format!("terminal_is_watched {job}");
    node.root(&format!("systemctl restart slurmd; await_slurmd; await '{is_listening}'"));
    node.root(&format!("scontrol suspend {job}; await '! {is_listening}'; scontrol resume {job}; await '{is_listening}'"));
    node.root(&format!("requeue_and_hold {job}"));
    assert_eq!(terminal.told_by_the_end(), [closing(&format!("{job} (run)"), "was requeued")]);
    stopped.told_by_the_end();
}

fn a_time_limit_is_announced_unless_it_was_extended(node: &Node) {
    node.set_settings("warning_minutes = 1");
    let ask = gpus(1).named("run").for_minutes(2);
    let [extended, ending] = node.start_all([("bob", ask), ("alice", ask)]).map(|job| job.id);
    let (mut his, hers) = (watched(node, "bob", &extended), watched(node, "alice", &ending));
    node.root(&format!("scontrol update job={extended} TimeLimit=10"));

    let told = hers.told_by_the_end();
    let warning = format!(
        "job {ending} (run) reaches its time limit in 1 minute, and this login will end with it."
    );
    assert_eq!(told, [warning, closing(&format!("{ending} (run)"), "has reached its time limit")]);
    assert_eq!((his.answer("gpus"), his.told()), ("0".into(), vec![]));
    node.set_settings("warning_minutes = 9");
    his.wait_until_told(&format!("job {extended} (run) reaches its time limit in "));
}

fn a_preempted_job_says_so(node: &Node) {
    let job = node.start("alice", gpus(8).named("run")).id;
    let terminal = watched(node, "alice", &job);
    node.undo_later("scancel -p urgent");
    node.start("bob", slurm_job("-p urgent --gres=gpu:8"));
    assert_eq!(terminal.told_by_the_end(), [closing(&format!("{job} (run)"), "was preempted")]);
}

fn an_exempt_account_is_told_that_it_is_outside(node: &Node) {
    let [_, job] =
        node.start_all([("bob", gpus(5)), ("admin", gpus(3).named("run"))]).map(|job| job.id);
    let command = Terminal::open(node, &["admin@node", "sh"]);
    let mut login = Terminal::open(node, &["admin@node"]);
    assert_eq!(
        login.wait_until_told("exempt"),
        format!(
            "your account is exempt, so you are outside your job {job} (run), and every GPU is open to you. To enter the job, run `gpuguard shell {job}`."
        )
    );
    assert_eq!(login.answer("gpus"), "0,1,2,3,4,5,6,7");
    assert_eq!(login.answer(&format!("gpuguard shell {job} -- gpus")), "5,6,7");
    assert_eq!((login.told().len(), command.told()), (1, vec![]));
}

fn a_job_that_waits_or_has_ended_is_no_typo(node: &Node) {
    let [_, over] =
        node.start_all([("alice", gpus(1)), ("alice", gpus(1).named("over"))]).map(|job| job.id);
    node.root(&format!("scancel {over}; await '[ -z \"$(squeue -h -j {over})\" ]'"));
    let held = node.user("alice", "sbatch --parsable -H -J later -o /dev/null --wrap true").ok();
    for (name, said) in [
        (
            "later",
            format!("job {held} (later) is pending (JobHeldUser), and can be reached once it runs"),
        ),
        ("over", format!("job {over} (over) has ended (cancelled)")),
        ("typo", "\"typo\" is not one of your jobs on this node".into()),
    ] {
        let login =
            node.ssh_with(&["-tt", "-o", &format!("SetEnv=GPUGUARD_JOB={name}")], "alice", "");
        assert!(login.status != 0 && login.stdout.contains(&said), "{login:?}");
        for command in ["use", "shell"] {
            node.user("alice", &format!("gpuguard {command} {name}")).refused(&said);
        }
    }
    node.user("alice", "gpuguard connect over").refused("has ended (cancelled)");
}
