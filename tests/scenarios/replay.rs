//! A replay of PBS: events that were recorded from the real one go through the real hook file.
//! The kernel, sshd and PAM are real. `make test-pbs` has PBS itself.

use gpuguard_lab::{Node, Terminal};

use crate::runner::Scenario;
use crate::scenario;
use crate::setup::on_stock;

/// Slurm has no plugin here, since it would keep writing the inventory that these leave to PBS.
pub fn all() -> Vec<Scenario> {
    vec![
        on_stock(scenario!(jobs_get_their_cards_and_give_them_back)),
        on_stock(scenario!(a_card_waits_for_its_last_process_and_a_lost_end_is_made_up))
            .full_only(),
    ]
}

/// `begin ID USER GPUS`, and `launch ID USER SCRIPT`, which leaves the task running.
const MOM: &str = r#"
    begin() { replay begin id=$1 euser=$2 "exec_vnode=(gpu01:ncpus=1:ngpus=$3)" && touch /var/tmp/pbs/mom_priv/jobs/$1.JB; }
    launch() { (replay launch id=$1 >/run/lab/out/env; exec setpriv --reuid $2 env -i $(</run/lab/out/env) PATH=$PATH bash -c "$3"); }
"#;

/// The least of PBS's files, a process with its daemon's name, and cards on two NUMA nodes.
fn pretend(node: &Node, mode: &str) {
    node.taint();
    node.undo_later("gpuguard setup --undo; systemctl stop pbs; rm -r /etc/pbs.conf /var/tmp/pbs");
    node.undo_later("for id in 1 2 3 4; do replay deleted id=$id.gpu01; done");
    node.root(&format!(
        r#"cover /sys/bus/pci/devices
        for n in {{0..7}}; do
            nvidia_card $n 0000:1$n:00.0 GPU-$n; mkdir /sys/bus/pci/devices/0000:1$n:00.0
            echo $((n / 4)) >/sys/bus/pci/devices/0000:1$n:00.0/numa_node
        done
        mkdir -p /var/tmp/pbs/{{mom_priv/{{jobs,hooks}},server_priv/hooks}}; cd /var/tmp/pbs; cp /bin/sleep pbs_mom
        printf '%s\n' PBS_HOME=$PWD PBS_EXEC=$PWD >/etc/pbs.conf
        systemd-run -q -u pbs -p Delegate=yes $PWD/pbs_mom 3000; await 'pgrep -x pbs_mom >mom_priv/mom.lock'
        gpuguard setup --scheduler pbs 2>&1 | grep "does not have gpuguard's hook"
        gpuguard pbs-hook | grep -o 'event="[^"]*' | tr -d '"' >mom_priv/hooks/gpuguard.HK
        cp /usr/lib/gpuguard/pbs_hook.py mom_priv/hooks/gpuguard.PY
        replay begin; [ -z "$(find /sys/fs/cgroup -name '*.gpu01+*')" ]
        gpuguard setup --apply --scheduler pbs --mode {mode}"#
    ));
}

fn jobs_get_their_cards_and_give_them_back(node: &Node) {
    let mom = |script: &str| node.try_root(&format!("{MOM}{script}"));
    pretend(node, if node.cell().v1 { "pam" } else { "force-command" });
    let look = "'echo $(gpus) cuda=$CUDA_VISIBLE_DEVICES; setsid sleep 7301 &>/dev/null &'";
    let seen = mom(&format!(
        "begin 1.gpu01 bob 3; begin 2.gpu01 alice 2; begin 3.gpu01 carol 0
         launch 2.gpu01 alice {look}; launch 3.gpu01 carol {look}"
    ));
    assert_eq!(seen.quiet(), "4,5 cuda=0,1\nnone cuda=");
    assert_eq!([node.view("alice"), node.view("carol")], ["4,5 cuda=0,1", "none cuda="]);
    let refused = mom("begin 4.gpu01 bob 9");
    assert!(
        refused.stderr.starts_with("hold u: gpuguard: ")
            && refused.stderr.contains("needs 9 of the 8"),
        "{refused:?}"
    );

    let mut terminal = Terminal::open(node, &["alice@node"]);
    assert_eq!(terminal.answer("echo $PBS_JOBID $GPUGUARD_GPUS"), "2.gpu01 4,5");
    mom("replay out-of-time id=2.gpu01; await '! pgrep -u alice -fx \"sleep 7301\"'; pgrep -u carol -fx 'sleep 7301'").ok();
    assert!(
        terminal.told_by_the_end()[0]
            .ends_with("has reached its time limit, and this login ends with it.")
    );
    node.ssh("alice", "gpus").refused("so start one with qsub");
    assert_eq!(mom("begin 4.gpu01 alice 4; launch 4.gpu01 alice gpus").quiet(), "4,5,6,7");

    // The jobs that outlast setup still have their events.
    let status = "as bob gpuguard status";
    assert!(!mom(&format!("replay deleted id=1.gpu01; {status}")).ok().contains("not set up"));
    let undone = mom(&format!("gpuguard setup --undo; replay periodic; {status}")).ok();
    assert!(undone.contains("gpuguard is not set up on this machine"), "{undone}");
}

fn a_card_waits_for_its_last_process_and_a_lost_end_is_made_up(node: &Node) {
    let mom = |script: &str| node.try_root(&format!("{MOM}{script}"));
    pretend(node, "pam");
    mom("begin 1.gpu01 bob 8; launch 1.gpu01 bob 'sleep 7302 &>/dev/null &'; replay suspend id=1.gpu01").ok();
    node.ssh("bob", "gpus").refused("is suspended");
    // Neither a lost record nor a late end of an earlier run frees the cards.
    mom("replay resume id=1.gpu01; replay deleted id=1.gpu01 run_version=0; rm /run/gpuguard/jobs/1001/1.gpu01.json").ok();
    assert!(mom("begin 2.gpu01 alice 1").stderr.contains("the jobs that hold some are [1.gpu01]"));

    // PBS has forgotten the job, without an event.
    node.undo_later("date -s '-100 seconds'");
    mom("date -s '+100 seconds'; replay periodic; pgrep -fx 'sleep 7302'").ok();
    mom("rm /var/tmp/pbs/mom_priv/jobs/1.gpu01.JB; replay periodic; await '! pgrep -fx \"sleep 7302\"'").ok();
    assert_eq!(mom("begin 2.gpu01 alice 8; launch 2.gpu01 alice gpus").quiet(), "0,1,2,3,4,5,6,7");
}
