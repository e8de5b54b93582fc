//! The setuid helper, run by hand by an ordinary user, gives nothing away.

use gpuguard_lab::{Job, Node, gpus, quote};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(an_odd_caller_gets_her_own_job_or_nothing).quick_on_v2().helper_alone(),
        scenario!(a_stopped_helper_holds_nothing_up).full_only().helper_alone(),
        scenario!(a_process_of_a_step_stays_in_it).helper_alone(),
        scenario!(links_and_wrong_owners_are_refused).quick_on_v1().helper_alone(),
        scenario!(a_job_name_stays_text).quick_on_v1().both_modes(),
    ]
}

fn an_odd_caller_gets_her_own_job_or_nothing(node: &Node) {
    let [bob, Job { id, .. }] = start_bob_and_alice(node);
    let alice = |script: &str| {
        node.user("alice", &script.replace("ADOPT", &format!("/usr/bin/gpuguard-adopt --job {id}")))
    };
    alice(&format!("gpuguard-adopt --job {} gpus", bob.id))
        .refused(&format!("is not one of your jobs on this node, so choose among yours: [{id}"));
    alice("gpuguard-adopt --job ../1001/1 gpus").refused("is not one of your jobs");
    alice("gpuguard-adopt --job $(printf %02000d 1) gpus").refused("at most 1024 bytes");
    alice("SSH_USER_AUTH=/etc/shadow gpuguard-adopt").refused("sshd did not say how you logged in");
    alice("setpriv --no-new-privs ADOPT gpus").refused("lacks its setuid bit");

    let odd = "env -i ADOPT /usr/local/bin/gpus
        env $'A\\nB=\\xff' SLURM_JOB_GPUS=0 USER=bob RUST_LOG=trace RUST_BACKTRACE=full MALLOC_ARENA_MAX=1 ADOPT gpus
        ADOPT sh -c 'gpus >/run/lab/out/closed' <&- >&- 2>&-; cat /run/lab/out/closed";
    assert_eq!(alice(odd).quiet(), "5,6,7\n5,6,7\n5,6,7");

    let limits = "for limit in nofile={3..9} as={4,6,8,12}000000 stack={16,64}000 fsize=0 nproc=1; do
            prlimit --$limit ADOPT bash -c '[ -r /dev/nvidia0 ] && echo foreign; [ -r /dev/nvidia5 ] && echo own' 2>/dev/null
        done | sort -u";
    assert_eq!(alice(limits).ok(), "own");

    let identity = "grep -E '^(Uid|Gid|Groups|Cap(Prm|Eff|Amb)|Sig(Blk|Ign))' /proc/self/status; ls /proc/self/fd";
    assert_eq!(
        alice(&format!("ADOPT sh -c {} 7</dev/zero", quote(identity))).quiet(),
        alice(identity).quiet()
    );

    // No driver answers for a stand-in GPU, so the descriptor is one that only names the device.
    let holding = |fd: u8| {
        format!(
            "perl -e 'use POSIX; dup2(POSIX::open(q(/dev/nvidia0), 010000000), {fd}); exec @ARGV'"
        )
    };
    let count = "sh -c 'ls -l /proc/self/fd | grep -c nvidia0; true'";
    assert_ne!(alice(&format!("{} {count}", holding(9))).quiet(), "0");
    assert_eq!(alice(&format!("{} ADOPT {count}", holding(9))).quiet(), "0");
    alice(&format!("{} ADOPT gpus", holding(0))).refused("a GPU is open as standard input");
}

fn a_stopped_helper_holds_nothing_up(node: &Node) {
    let [_, job] = start_bob_and_alice(node);
    let stepd = node.record(&job.id)["supervisor"]["pid"].to_string();
    node.set_settings("stepd_timeout_seconds = 60");
    // A frozen stepd holds the helper half way, with a socket to its child and one to the stepd.
    node.undo_later(&format!("kill -CONT {stepd} 2>/dev/null || true"));
    node.root(&format!(
        "kill -STOP {stepd}; as alice gpuguard-adopt --job {} gpus &>/run/lab/out/result </dev/null &
         await '[ $(ls -l /proc/$(pgrep -U root -x gpuguard-adopt)/fd | grep -c socket) = 2 ]'",
        job.id
    ));
    let stop = |whose: &str| {
        node.user("alice", &format!("kill -STOP $(pgrep -U {whose} -x gpuguard-adopt)"))
    };
    assert!(stop("root").stderr.contains("not permitted"));
    stop("alice").ok();

    // A terminal's Ctrl-Z could still stop both. The job must end all the same, and the helper fail.
    node.root(&format!("pkill -STOP -x gpuguard-adopt; kill -CONT {stepd}"));
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");
    node.end_jobs();
    let result = node.root("pkill -CONT -x gpuguard-adopt; await '[ -s /run/lab/out/result ]'; cat /run/lab/out/result");
    assert!(result.starts_with(&format!("gpuguard: job {} is ending", job.id)), "{result}");
}

/// Slurm could not end a task that had left, and would drain the node.
fn a_process_of_a_step_stays_in_it(node: &Node) {
    let [first, second] = node.start_all([("alice", gpus(1)); 2]).map(|job| job.id);
    let enter = format!("gpuguard-adopt --job {second} gpus");
    for task in [enter.clone(), format!("sh -c '{enter}; exit $?'")] {
        node.user("alice", &format!("srun --jobid {first} --overlap {task}"))
            .refused("srun --overlap --jobid");
    }
    assert_eq!(node.user("alice", &format!("gpuguard-adopt --job {first} {enter}")).quiet(), "1");
}

fn links_and_wrong_owners_are_refused(node: &Node) {
    let [bob, alice] = start_bob_and_alice(node);
    let record = format!("/run/gpuguard/jobs/1000/{}.json", alice.id);
    let bobs = format!("/run/gpuguard/jobs/1001/{}.json", bob.id);
    node.set_settings("");
    node.pause_slurmd();
    let (directory, settings) = ("/run/gpuguard/jobs/1000", "/etc/gpuguard/gpuguard.toml");
    let cases = [
        (format!("chown alice {record}"), format!("chown root {record}")),
        (format!("chmod o+w {directory}"), format!("chmod o-w {directory}")),
        (format!("mv {record} /run/r; ln -s /run/r {record}"), format!("mv /run/r {record}")),
        (format!("mv {record} /run/r; cp {bobs} {record}"), format!("mv /run/r {record}")),
        (
            format!("mv {directory} /run/d; ln -s /run/d {directory}"),
            format!("rm {directory}; mv /run/d {directory}"),
        ),
        (format!("chown alice {settings}"), format!("chown root {settings}")),
    ];
    for (damage, repair) in cases {
        node.root(&damage);
        let outcome = node.user("alice", &format!("gpuguard-adopt --job {} gpus", alice.id));
        node.root(&repair);
        outcome.refused("tell the administrator");
    }
    assert_eq!(node.view("alice"), "5,6,7 cuda=0,1,2");

    node.root(&format!("head -c 70000 /dev/zero | tr '\\0' '#' >{settings}"));
    node.ssh("alice", "gpus").refused("over the limit of 65536 bytes");
}

fn a_job_name_stays_text(node: &Node) {
    let name = "a\"b\n\x1b[2Jgpuguard: forged $(touch /run/lab/out/ran) %s%n";
    let job = node.start("alice", gpus(1).named(name));
    assert_eq!(node.record(&job.id)["name"], name);
    assert!(!node.ssh("alice", "env").quiet().contains('\x1b'));

    node.edit("/usr/bin/gpuguard-adopt", "chmod u+s $file");
    let refusal =
        node.user("alice", &format!("gpuguard-adopt --job {} true", quote(&format!("not {name}"))));
    refusal.refused(r#"not a\"b\n\u{1b}[2Jgpuguard: forged $(touch"#);
    assert_eq!(refusal.stderr.lines().count(), 1);
    let logged = node.root("await 'journalctl -q -n 1 -t gpuguard-adopt | grep -q forged'; journalctl -q -a -o cat -n 1 -t gpuguard-adopt; [ ! -e /run/lab/out/ran ]");
    assert!(
        !logged.contains('\x1b')
            && logged.starts_with("outcome=refused")
            && logged.contains("forged")
            && !logged.contains('\n'),
        "{logged}"
    );
}
