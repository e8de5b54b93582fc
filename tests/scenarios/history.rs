//! What the journal can answer: the audit week's report, who had a GPU, and the metrics.

use std::process::Command;

use gpuguard_lab::{Cell, Cluster, Mode, Node, Output, gpus};
use serde_json::{Value, json};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;
use crate::setup::undo_afterwards;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(an_audit_week_ends_with_a_verdict).modes(&[Mode::Off]).on(with_cards).full_only(),
        scenario!(a_gpu_leads_to_its_job_and_logins).both_modes().on(with_cards).quick_on_v2(),
        scenario!(a_crash_shows_as_a_lost_end).on(with_cards).full_only(),
        scenario!(node_exporter_serves_the_metrics).both_modes().on(with_cards).full_only(),
    ]
}

pub fn with_cards(_: Cell) -> Cluster {
    Cluster {
        gres: "gpu:a100:8".into(),
        gres_conf: "Name=gpu Type=a100 File=/dev/nvidia[0-7]\n".into(),
        // PCI order is the reverse of Slurm's.
        machine: "for n in {0..7}; do nvidia_card $n 0000:$((90 - n)):00.0 GPU-$n$n; done".into(),
        ..Default::default()
    }
}

/// An earlier scenario may have destroyed a record, and a job with a lost end is always shown.
fn empty_the_journal(node: &Node) {
    node.root("journalctl -q --rotate; journalctl -q --vacuum-size=1");
}

/// From a second in which nothing of an earlier scenario's happened.
fn now(node: &Node) -> String {
    node.root("was=$EPOCHSECONDS; await '((EPOCHSECONDS > was))'; echo @$EPOCHSECONDS")
}

fn ask(node: &Node, command: &str) -> Value {
    serde_json::from_str(&node.root(&format!("journalctl --sync; gpuguard {command} --json")))
        .unwrap()
}

/// How many requests `script` costs the controller, beside sdiag's own.
fn requests_for(node: &Node, script: &str) -> String {
    node.root(&format!("sdiag -r >/dev/null; {script} >&2; sdiag | grep -E '^\\s+REQUEST_.*count:[1-9]' | grep -v STATS_INFO || true"))
}

fn an_audit_week_ends_with_a_verdict(node: &Node) {
    undo_afterwards(node);
    node.root("gpuguard setup --apply --mode audit");
    let since = now(node);
    let report = || ask(node, &format!("report --since {since}"));
    assert_eq!(report()["verdict"], "no-data");
    let [_, job] = start_bob_and_alice(node);
    node.ssh("alice", "true").ok();
    assert_eq!([&report()["verdict"], &report()["audited_logins"]], [&json!("ready"), &json!(1)]);
    assert_eq!(requests_for(node, "gpuguard doctor --health"), "");
    let proved = node.root("gpuguard doctor --health --prove | tr -s ' '");
    assert!(
        proved.contains(&format!(
            "\n{} alice nvidia5,nvidia6,nvidia7 nvidia5,nvidia6,nvidia7",
            job.id
        )),
        "{proved}"
    );
    assert_eq!(node.try_root("gpuguard fence status >/dev/null || gpuguard doctor").status, 1);

    // The stand-in GPUs have no driver, so a file is only held by its path.
    let hold =
        "exec python3 -c 'import os, time; os.open(\"/dev/nvidia0\", os.O_PATH); time.sleep(3000)'";
    node.undo_later("pkill -u carol -x python3");
    let _login = node.ssh_in_background("carol", hold).stdin.take();
    node.user("bob", "logger --journald <<<$'GPUGUARD_EVENT=stray\\nGPUGUARD_USER=alice'; logger --journald <<<$'GPUGUARD_EVENT=pam\\nGPUGUARD_LINE=outcome=would-refuse user=\"alice\" source=x reason=\"forged\"'; logger -p authpriv.warning 'pam_gpuguard: outcome=would-refuse user=\"alice\" source=x reason=\"forged\"'").ok();
    node.wait_for(&format!(
        "gpuguard report --since {since} | grep -q 'python3 on gpu01:/dev/nvidia0'"
    ));
    let collected = format!(
        "journalctl --sync; mkdir /run/lab/out/all; cp /var/log/journal/*/system.journal /run/lab/out/all; gpuguard report -D /run/lab/out/all --since {since}"
    );
    let text = node.root(&collected);
    assert!(
        text.starts_with(
            "carol, on gpu01\n  Logins that would be refused: 1. you have no running job"
        ),
        "{text}"
    );
    assert!(text.contains("would stop: 1.\nVerdict: not ready."), "{text}");

    // A gap in the log is told, and drains no node.
    let gaps = || {
        let health = node.root("gpuguard doctor --health");
        ["the audit timer is", "before they are audited"].map(|gap| health.contains(gap))
    };
    assert_eq!(gaps(), [false, false]);
    node.root("systemctl stop gpuguard-audit.timer");
    node.edit("/etc/pam.d/sshd", "sed -i '1i account sufficient pam_permit.so' $file");
    assert_eq!(gaps(), [true, true]);
    node.root("sed -i '1s/sufficient/[success=9 default=ignore]/' /etc/pam.d/sshd");
    assert!(node.root("gpuguard doctor --health").contains("shorten that jump"));
    node.root("sed -i 1d /etc/pam.d/sshd; gpuguard setup --apply");
    assert_eq!(gaps(), [false, false]);

    node.root("sed -i /pam_gpuguard/d /etc/pam.d/sshd");
    let unaudited = node.try_root("gpuguard doctor --health");
    assert!(
        unaudited.status == 1 && unaudited.stdout.contains("no login is audited"),
        "{unaudited:?}"
    );
}

fn a_gpu_leads_to_its_job_and_logins(node: &Node) {
    empty_the_journal(node);
    let history = |options: &str| -> Vec<Value> {
        ask(node, &format!("history {options}"))["jobs"].as_array().unwrap().clone()
    };
    let [bob, alice] =
        node.start_all([("bob", gpus(5)), ("alice", gpus(3).named("a\nGPUGUARD_UID=0"))]);
    node.ssh("alice", "true").ok();
    let during = now(node);
    let forged = "GPUGUARD_EVENT=job-start\\nGPUGUARD_JOB=999\\nGPUGUARD_UID=1002\\nGPUGUARD_GPU=6\\nGPUGUARD_GPU_INDEX=6";
    node.user("bob", &format!("logger --journald <<<$'{forged}'")).ok();
    // The record goes, and then the rest of the tidying fails.
    node.undo_later("rm -rf /run/gpuguard/jobs/1000");
    node.root(&format!(
        "cd /run/gpuguard/jobs/1000; mkdir .stuck; scancel {0}; await '[ ! -e {0}.json ]'",
        alice.id
    ));
    now(node);
    let carol = node.start("carol", gpus(3));

    let found = history(&format!("--gpu 6 --at {during}"));
    let [run] = &found[..] else { panic!("{found:?}") };
    assert_eq!(
        [&run["job"], &run["user"], &run["end"]],
        [&json!(alice.id), &json!("alice"), &json!("recorded")]
    );
    assert_eq!(
        run["gpus"][1],
        json!({ "idx": 6, "device": "/dev/nvidia6", "uuid": "GPU-66", "pci": "0000:84:00.0" })
    );
    assert_eq!(run["logins"].as_array().unwrap().len(), 1);
    let ids = |options: &str| -> Vec<Value> {
        history(&format!("--since {during} {options}"))
            .iter()
            .map(|run| run["job"].clone())
            .collect()
    };
    for name in ["gpu-66", "PCI:0000:84:00"] {
        assert_eq!(ids(&format!("--gpu {name}")), [&*alice.id, &*carol.id]);
    }
    assert_eq!(ids("--user bob"), [bob.id]);
    assert!(
        node.root(&format!("gpuguard history --job {} --since {during}", carol.id))
            .contains("and still running\n  GPU 5: /dev/nvidia5")
    );
}

fn a_crash_shows_as_a_lost_end(node: &Node) {
    node.taint();
    empty_the_journal(node);
    let job = node.start("alice", gpus(1)).id;
    let during = now(node);
    node.crash();
    let told = node.root(&format!("gpuguard history --gpu 0 --at {during}"));
    assert!(
        told.starts_with(&format!("Job {job} of alice")) && told.contains("an end that was lost"),
        "{told}"
    );
    assert_eq!(node.root("gpuguard history --gpu 0 --at now"), "The journal has no such job.");
    node.root("systemctl start slurmctld slurmd; await 'scontrol ping >/dev/null'");
}

fn node_exporter_serves_the_metrics(node: &Node) {
    let count = |text: &str, outcome: &str| -> u32 {
        let start = format!("gpuguard_logins_total{{outcome=\"{outcome}\"}} ");
        text.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    };
    let before = node.root("! systemctl is-enabled -q gpuguard-metrics.timer && gpuguard metrics");
    let [_, job] = start_bob_and_alice(node);
    node.ssh("alice", "true").ok();
    node.ssh("carol", "true").refused("you have no running job");
    assert_eq!(requests_for(node, "journalctl --sync; gpuguard metrics"), "");

    node.undo_later("systemctl stop gpuguard-metrics.timer exporter; rm -f /var/lib/prometheus/node-exporter/gpuguard.prom");
    let scraped = node.root(
        "systemctl start gpuguard-metrics.timer; cd /var/lib/prometheus/node-exporter
         systemd-run -q -u exporter -p User=prometheus prometheus-node-exporter --collector.disable-defaults --collector.textfile --collector.textfile.directory=$PWD
         scrape() { python3 -c 'import urllib.request as web; print(web.urlopen(\"http://localhost:9100/metrics\").read().decode())' 2>/dev/null; }
         await '[ -e gpuguard.prom ] && scrape >/dev/null'; scrape",
    );
    let holder = format!(
        "gpuguard_gpu_job{{UUID=\"GPU-55\",idx=\"5\",job_id=\"{}\",user=\"alice\"}} 1",
        job.id
    );
    for line in [
        "gpuguard_protected 1",
        "gpuguard_jobs_without_record 0",
        "gpuguard_strays 0",
        "node_textfile_scrape_error 0",
        &holder,
    ] {
        assert!(scraped.lines().any(|its| its == line), "{line} is not in {scraped}");
    }
    assert_eq!(
        ["admitted", "refused"].map(|outcome| count(&scraped, outcome) - count(&before, outcome)),
        [1, 1]
    );
    Output::of(
        Command::new("promtool").args(["check", "metrics"]),
        (node.root("gpuguard metrics") + "\n").as_bytes(),
    )
    .quiet();
    assert!(
        node.root("gpuguard fence down; gpuguard metrics; gpuguard fence up")
            .contains("\ngpuguard_protected 0\n")
    );
}
