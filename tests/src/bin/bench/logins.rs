//! Whole ssh logins. One sshd serves each guard to another user, so that they can take turns.

use std::collections::BTreeMap;
use std::time::Instant;

use gpuguard_lab::{Node, Output, gpus};

use crate::samples::Samples;
use crate::{ROUNDS, bench};

struct Guard {
    name: &'static str,
    user: &'static str,
    stack: &'static str,
    /// The files that its logins must reach, and no others.
    gpus: &'static str,
}

const GUARDS: [Guard; 4] = [
    Guard { name: "no guard", user: "admin", stack: "none", gpus: "01234567" },
    Guard { name: "pam_slurm_adopt", user: "carol", stack: "peer", gpus: "2" },
    Guard { name: "PAM mode", user: "bob", stack: "pam", gpus: "1" },
    Guard { name: "ForceCommand mode", user: "alice", stack: "account", gpus: "0" },
];
const BURST: usize = 128;
const BURST_ROUNDS: usize = 3;

pub fn one_at_a_time(node: &Node) {
    serve_each_guard(node);
    let mut samples = Samples::default();
    for guard in in_turns(ROUNDS) {
        let started = Instant::now();
        node.ssh(guard.user, "true").quiet();
        samples.push(guard.name, started.elapsed().as_secs_f64() * 1000.0);
    }
    println!("\nA whole ssh login: ms, and ms more than with no guard");
    for Guard { name, .. } in GUARDS {
        let (own, added) = (samples.of(name), samples.added(name, "no guard"));
        println!("  {name:24}{:24}{added}", own.to_string());
    }
}

pub fn all_at_once(node: &Node) {
    serve_each_guard(node);
    let count_requests = || bench(node, "controller_requests").parse::<usize>().unwrap();
    let mut samples = Samples::default();
    let mut tallies: BTreeMap<&str, BTreeMap<String, usize>> = BTreeMap::new();
    for (turn, guard) in in_turns(BURST_ROUNDS).enumerate() {
        // This slurmstepd keeps a thread for each login that it has had.
        if turn > 0 && turn % GUARDS.len() == 0 {
            node.end_jobs();
            start_jobs(node);
        }
        let (before, started) = (count_requests(), Instant::now());
        let logins = burst(node, guard.user);
        samples.push(guard.name, started.elapsed().as_secs_f64());
        let mut tally = |what: String, count| {
            *tallies.entry(guard.name).or_default().entry(what).or_default() += count;
        };
        tally("requests to the controller".into(), count_requests() - before);
        logins.iter().for_each(|login| tally(outcome(login, guard), 1));
    }
    println!("\n{BURST} logins at once, {BURST_ROUNDS} times over: seconds, and totals");
    for Guard { name, .. } in GUARDS {
        println!("  {name:24}{:.1}", samples.of(name));
        tallies[name].iter().for_each(|(what, count)| println!("    {count:5} {what}"));
    }
}

fn burst(node: &Node, user: &str) -> Vec<Output> {
    // QEMU's forwarded ports queue one connection and drop the rest, so these share one that is open.
    let tunnel =
        format!("ProxyCommand=ssh -F {} -W 127.0.0.1:22 control", node.ssh_config().display());
    let probe = "for n in 0 1 2 3 4 5 6 7; do [ ! -r /dev/nvidia$n ] || printf $n; done";
    let start = |_| {
        let mut ssh = node.client("ssh");
        ssh.args(["-o", &tunnel, "-o", "ConnectTimeout=600", &format!("{user}@node"), probe]);
        std::thread::spawn(move || Output::of(&mut ssh, &[]))
    };
    let logins: Vec<_> = (0..BURST).map(start).collect();
    logins.into_iter().map(|login| login.join().unwrap()).collect()
}

fn outcome(login: &Output, guard: &Guard) -> String {
    match login.status {
        0 if login.stdout == guard.gpus => "logins with the right GPUs".into(),
        0 => format!("logins with the WRONG GPUs: {:?}", login.stdout),
        _ => format!("logins FAILED: {:?}", [&*login.stderr, &login.stdout].concat().trim()),
    }
}

fn serve_each_guard(node: &Node) {
    let block = |Guard { user, stack, .. }| {
        let unforced = if user == "alice" { "" } else { "ForceCommand none\nExposeAuthInfo no\n" };
        format!("Match User {user}\nPAMServiceName bench-{stack}\n{unforced}")
    };
    node.set_sshd(&format!("MaxStartups 1000\nLoginGraceTime 0\n{}", GUARDS.map(block).concat()));
    start_jobs(node);
}

fn start_jobs(node: &Node) {
    node.start_all([("alice", gpus(1)), ("bob", gpus(1)), ("carol", gpus(1))]);
}

/// Each round has every guard once, and another goes first.
fn in_turns(rounds: usize) -> impl Iterator<Item = &'static Guard> {
    (0..rounds).flat_map(|round| GUARDS.iter().cycle().skip(round).take(GUARDS.len()))
}
