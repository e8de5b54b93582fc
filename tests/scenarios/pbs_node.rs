//! What an administrator gets on real PBS: cards are never given twice, and never lost.

use gpuguard_lab::{Mode, Node, gpus, quote, write};

use crate::pbs::on_pbs;
use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let on_v2 = |scenario: Scenario| scenario.only(|cell| !cell.v1);
    [
        on_v2(scenario!(installing_harms_no_job_and_audit_mode_confines_none).modes(&[Mode::Off])),
        on_v2(scenario!(a_rollback_leaves_a_protected_node_protected)),
        on_v2(scenario!(a_rerun_and_a_suspension_keep_the_cards_straight)),
        on_v2(scenario!(a_restart_of_pbs_mom_and_a_reboot_do_too)),
        on_v2(scenario!(a_job_that_cannot_have_its_cards_is_held_with_the_reason)),
        on_v2(scenario!(neither_a_jobs_text_nor_a_dead_hook_gets_it_a_card)),
        scenario!(doctor_names_a_stock_hook_that_does_harm),
        scenario!(gpuguard_picks_where_the_stock_hook_does_not).only(|cell| cell.v1),
        on_v2(scenario!(a_soak_gives_no_card_twice)),
    ]
    .map(on_pbs)
    .into()
}

const ALL: &str = "0,1,2,3,4,5,6,7";

fn assert_all_cards_are_free(node: &Node) {
    node.end_jobs();
    assert_eq!(node.start("carol", gpus(8)).batch_gpus, ALL);
}

fn installing_harms_no_job_and_audit_mode_confines_none(node: &Node) {
    crate::setup::undo_afterwards(node);
    let older = node.start("alice", gpus(1));
    assert_eq!(older.batch_gpus, ALL);
    node.root("gpuguard setup --apply --scheduler pbs --mode audit");
    let audited = node.start("bob", gpus(2));
    assert_eq!([audited.batch_gpus, node.view("carol")], [ALL, crate::setup::ALL]);
    node.wait_for("journalctl -q -n 300 | grep -q 'outcome=would-refuse user=.carol'");

    let said = node.root("gpuguard setup --apply --mode pam");
    assert!(said.contains(&format!("the jobs [{}] began without gpuguard", older.id)), "{said}");
    node.ssh("alice", "gpus").refused("you have no running job");
    assert_eq!(node.view("bob"), "0,1 cuda=0,1");
    assert_eq!(node.start("carol", gpus(1)).batch_gpus, "2");

    // A hook for the epilogue would keep this script from running.
    let epilogue = write("$file", "#!/bin/sh\ntouch /run/lab/out/epilogue\n") + "chmod 700 $file";
    node.edit("/var/spool/pbs/mom_priv/epilogue", &epilogue);
    node.root("gpuguard setup --undo; [ $(pgrep -cfx 'sleep 3000') = 3 ]");
    node.end_jobs();
    node.root("[ -e /run/lab/out/epilogue ]");
    node.edit("/usr/bin/gpuguard", "rm $file");
    assert_eq!(node.start("alice", gpus(1)).batch_gpus, ALL);
    node.end_jobs();
}

fn a_rollback_leaves_a_protected_node_protected(node: &Node) {
    node.start("alice", gpus(1));
    // This fails setup's step for PBS, and keeps the hook from learning the cards anew.
    let lock = "/run/gpuguard/private/pbs.lock";
    node.undo_later(&format!("rmdir {lock}"));
    // The hook may make the file again in between.
    node.wait_for(&format!("rm -f {lock} && mkdir {lock}"));
    let outcome = node.try_root("gpuguard setup --apply");
    assert!(outcome.stderr.contains(lock) && outcome.stderr.contains("as it was"), "{outcome:?}");
    node.root("[ -e /run/gpuguard/inventory.json ]");
    assert_eq!(node.view("alice"), "0 cuda=0");
}

fn a_rerun_and_a_suspension_keep_the_cards_straight(node: &Node) {
    let [first, job] = node.start_all([("bob", gpus(2)), ("alice", gpus(2))]).map(|job| job.id);
    let mut login = node.ssh_in_background("alice", "setsid sleep 7203 & exec sleep 7203");
    node.wait_for("[ $(pgrep -cfx 'sleep 7203') = 2 ]");
    node.root(&format!("qdel {first}; await '[ $(claims | wc -l) = 1 ]'; rm /run/lab/out/{job}; qrerun {job}; await '[ -s /run/lab/out/{job} ]'"));
    assert!(!login.wait().unwrap().success());
    assert_eq!(node.root(&format!("! pgrep -fx 'sleep 7203' && cat /run/lab/out/{job}")), "0,1");
    assert_eq!(node.view("alice"), "0,1 cuda=0,1");

    node.root(&format!("qsig -s suspend {job}; await '[ $(attribute {job} job_state) = S ]'"));
    node.ssh("alice", "gpus").refused("is suspended");
    assert_eq!(node.start("bob", gpus(6)).batch_gpus, "2,3,4,5,6,7");
    node.root(&format!("qsig -s resume {job}; await '[ $(attribute {job} job_state) = R ]'"));
    assert_eq!(node.view("alice"), "0,1 cuda=0,1");
    assert_all_cards_are_free(node);
}

fn a_restart_of_pbs_mom_and_a_reboot_do_too(node: &Node) {
    let prefix = node.cell().pbs.unwrap();
    let restart = |signal: &str, option: &str| {
        node.root(&format!(
            "pkill -{signal} -x pbs_mom; await '! pgrep -x pbs_mom >/dev/null'
             (echo 0 >/sys/fs/cgroup/system.slice/pbs.service/cgroup.procs; exec {prefix}/sbin/pbs_mom {option}) &>/dev/null </dev/null
             await 'pbsnodes gpu01 | grep -q \"state = free\"'"
        ))
    };
    let job = node.start("alice", gpus(2)).id;
    restart("INT", "-p");
    assert_eq!(node.start("bob", gpus(3)).batch_gpus, "2,3,4");
    assert_eq!(node.view("alice"), "0,1 cuda=0,1");

    let both_run_again = || {
        node.wait_for("[ $(ls /run/lab/out/*.gpu01 2>/dev/null | wc -l) = 2 ]");
        assert_eq!(node.root("cat /run/lab/out/*.gpu01 | tr , '\\n' | sort -u | wc -l; claims | wc -l; pgrep -cfx 'sleep 3000'"), "5\n2\n2");
        assert_eq!(
            node.view("alice"),
            node.root(&format!("echo $(cat /run/lab/out/{job}) cuda=0,1"))
        );
    };
    node.root("rm /run/lab/out/*");
    restart("KILL", "");
    both_run_again();
    node.reboot();
    node.root(&format!("start_pbs {prefix}"));
    both_run_again();
    assert_all_cards_are_free(node);
}

fn a_job_that_cannot_have_its_cards_is_held_with_the_reason(node: &Node) {
    let holder = node.start("bob", gpus(7)).id;
    node.undo_later("qmgr -c 'set node gpu01 resources_available.ngpus=8'");
    let advice = node.root("qmgr -c 'set node gpu01 resources_available.ngpus=9'; gpuguard doctor");
    assert!(advice.contains("PBS offers 9 GPUs here, and the node has 8"), "{advice}");
    let held = |words: &str| {
        let job = node.root("submit alice -l select=1:ngpus=2");
        let state = node.root(&format!("await '[ $(attribute {job} job_state) = H ]'; attribute {job} run_count; as alice gpuguard status"));
        assert!(state.starts_with("1\n") && state.contains(words), "{state}");
        job
    };
    let job = held(&format!(
        "it needs 2 of the 8 GPUs there and 1 are free; the jobs that hold some are [{holder}]"
    ));
    node.root(&format!("qdel {holder}; await '[ -z \"$(claims)\" ]'; as alice qrls {job}"));
    assert_eq!(
        node.root(&format!("await '[ -s /run/lab/out/{job} ]'; cat /run/lab/out/{job}")),
        "0,1"
    );

    let hanging =
        "#!/bin/sh\ncase $2 in *begin*) exec sleep 7204;; esac\nexec /var/tmp/gpuguard \"$@\"\n";
    node.end_jobs();
    node.edit(
        "/usr/bin/gpuguard",
        &format!("cp $file /var/tmp; {}chmod +x $file", write("$file", hanging)),
    );
    held("gpuguard: it did not answer in time");
}

fn neither_a_jobs_text_nor_a_dead_hook_gets_it_a_card(node: &Node) {
    let imitation = quote("x\npbs.event().job.exec_vnode=(gpu01:ncpus=1:ngpus=8)");
    let job = node.root(&format!("submit alice -l select=1:ncpus=1 -A {imitation}"));
    let log = node.root(&format!(
        "await '[ $(attribute {job} job_state) = H ]'; grep -h imitates /var/spool/pbs/mom_logs/*"
    ));
    assert!(log.contains("imitates PBS's own pbs.event().job.exec_vnode"), "{log}");

    // PBS starts a task whose launch hook has died just as it does with no such hook.
    node.undo_later("prepare_server gpu01");
    node.root("qmgr -c 'set hook gpuguard event -= execjob_launch'; await_hooks");
    assert_eq!(node.start("alice", gpus(1)).batch_gpus, "none");
    node.root("prepare_server gpu01");

    let task = |name: &str, word: &str| {
        format!("pbsdsh -n 0 -- /bin/sh -c 'touch {}/{name}' {}\n", "/run/lab/out", quote(word))
    };
    for (name, word) in [
        ("plain", "one, \"line\""),
        ("cut", "two\nlines"),
        ("quoted", "\"\"\"two\npbs.event().lines\"\"\""),
    ] {
        let script = task(name, word) + &format!("touch /run/lab/out/after-{name}");
        node.user("bob", &format!("qsub -j oe -o /dev/null <<<{}", quote(&script))).ok();
        node.wait_for(&format!("[ -e /run/lab/out/after-{name} ]"));
    }
    assert_eq!(node.root("cd /run/lab/out; ls plain cut quoted 2>/dev/null || true"), "plain");
}

fn doctor_names_a_stock_hook_that_does_harm(node: &Node) {
    node.undo_later("prepare_server gpu01");
    let doctor = node
        .try_root("gpuguard doctor >/dev/null; stock_hook true '\"c *:* rwm\"'; gpuguard doctor");
    assert!(
        doctor.status == 1
            && doctor.stdout.contains("allows \"c *:* rwm\", which confines nothing"),
        "{doctor:?}"
    );
    assert_eq!(doctor.stdout.contains("holds every job on a node with cgroup v2"), !node.cell().v1);
    if node.cell().v1 {
        assert_eq!(node.start("alice", gpus(1)).batch_gpus, ALL);
        node.ssh("alice", "gpus").refused("could not be confined");
        node.end_jobs();
    }
}

fn gpuguard_picks_where_the_stock_hook_does_not(node: &Node) {
    node.undo_later("prepare_server gpu01");
    let doctor = node.try_root("stock_hook false ''; gpuguard doctor");
    assert!(doctor.stdout.contains("refuses every job that asks for ngpus"), "{doctor:?}");
    let job = node.start("alice", gpus(0));
    assert_eq!([job.batch_gpus, node.view("alice")], ["none", "none cuda="]);
    node.end_jobs();

    node.root("no_stock_hook");
    let job = node.start("alice", gpus(2));
    assert_eq!([job.batch_gpus, node.view("alice")], ["0,1", "0,1 cuda=0,1"]);
    node.ssh("alice", "setsid sleep 7205 &>/dev/null </dev/null &").quiet();
    node.end_jobs();
    node.root("! pgrep -fx 'sleep 7205'");
}

/// Each job locks a file for each card that it can open, and a detached process keeps those locks.
fn a_soak_gives_no_card_twice(node: &Node) {
    node.root(
        &(write("/var/tmp/soak-job", include_str!("../guest/pbs-soak-job"))
            + "chmod 755 /var/tmp/soak-job"),
    );
    let counts = node.root(include_str!("../guest/pbs-soak"));
    println!("         {counts}");
    let count = |name: &str| -> u32 {
        counts
            .split(' ')
            .find_map(|it| it.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
            .unwrap()
    };
    assert!(count("starts") >= 200 && count("deleted") > 0 && count("rerun") > 0, "{counts}");
    assert_eq!(["wrong", "held", "left"].map(count), [0; 3], "{counts}");
    assert_all_cards_are_free(node);
}
