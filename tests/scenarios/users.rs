//! `gpuguard status` and `gpuguard ssh-config`.

use gpuguard_lab::{Mode, Node, gpus, slurm_job, write};
use serde_json::{Value, json};

use crate::choice::start_train_and_eval;
use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![
        scenario!(status_shows_jobs_gpus_and_logins)
            .quick_on_v2()
            .both_modes()
            .on(crate::history::with_cards),
        scenario!(a_host_block_follows_its_job).two_nodes().on(crate::layouts::two_nodes),
        scenario!(a_host_block_waits_and_checks_the_nodes_key).full_only(),
    ]
}

fn status_shows_jobs_gpus_and_logins(node: &Node) {
    let whole = node.start("bob", slurm_job("-p exclusive --gres=gpu:1")).id;
    assert!(
        node.user("bob", "gpuguard status")
            .quiet()
            .contains("it asked for 1 of the GPUs and holds all 8")
    );
    node.root(&format!("scancel {whole}; await no_jobs"));

    let [train, eval] = start_train_and_eval(node);
    let bob = node.start("bob", gpus(0).named("a\x1b[2J\nb")).id;
    node.user("alice", "gpuguard use train.sh").ok();
    let status: Value =
        serde_json::from_str(&node.ssh("alice", "gpuguard status --json").quiet()).unwrap();
    let [newer, older] = &status["jobs"].as_array().unwrap()[..] else { panic!("{status}") };
    assert_eq!(
        [&newer["id"], &newer["current"], &newer["notes"]],
        [&json!(eval.id), &json!(false), &json!([])]
    );
    assert_eq!(
        [&older["name"], &older["current"], &older["chosen"]],
        [&json!("train.sh"), &json!(true), &json!(true)]
    );
    assert!(older["time_left"].as_str().unwrap().starts_with('2'), "{older}");
    assert_eq!(
        older["gpus"][0],
        json!({ "idx": 0, "devices": ["/dev/nvidia0"], "ordinal": 2, "type": "a100", "uuid": "GPU-00", "pci": "0000:90:00.0" })
    );
    assert_eq!(older["steps"][1], json!({ "id": "1", "gpus": [1] }));
    assert_eq!([&status["logins"][0]["job"], &status["warnings"]], [&json!(train.id), &json!([])]);

    let held = node.user("alice", "sbatch --parsable -H -J later -o /dev/null --wrap true").ok();
    let in_tcsh = "SHELL=/bin/tcsh CUDA_VISIBLE_DEVICES=7 gpuguard status | tr -s ' '";
    let hers = node.ssh("alice", in_tcsh).quiet();
    assert!(hers.contains(&format!("\n{held} later pending (JobHeldUser)\n")), "{hers}");
    assert!(hers.ends_with("run: setenv CUDA_VISIBLE_DEVICES 0,1,2"), "{hers}");

    let table = node
        .ssh("alice", "gpuguard use eval >/dev/null; CUDA_VISIBLE_DEVICES=1,2,3 gpuguard status")
        .quiet();
    for part in [
        "<- you are here\n  IDX  DEVICE        CUDA  TYPE  UUID    PCI\n  0    /dev/nvidia0  2     a100  GPU-00  0000:90:00.0\n",
        "  Steps: 0 (IDX 0), 1 (IDX 1), batch (IDX 0,1,2)\n",
        "CUDA_VISIBLE_DEVICES=1,2,3 hides GPUs, since here yours are counted from 0; run: export CUDA_VISIBLE_DEVICES=0,1,2",
    ] {
        assert!(table.contains(part), "{table}");
    }

    let mut logins = ["bob", "admin"].map(|user| node.ssh_in_background(user, "exec cat"));
    node.wait_for("pgrep -xu bob cat && pgrep -xu admin cat");
    let roots = node.root("gpuguard status | tr -s ' ' | sed -E 's/ [0-9]+ cat / cat /'");
    for part in [
        &format!("Job {bob} \"a\\u{{1b}}[2J\\nb\" of bob"),
        "of alice",
        &format!("\nbob cat {bob}"),
        "\nadmin cat not adopted",
    ] {
        assert!(roots.contains(part), "{roots}");
    }
    logins.iter_mut().for_each(|login| assert!(login.wait().unwrap().success()));
}

/// gpu01 is the login node too, through the sshd that the tests steer it by.
fn a_host_block_follows_its_job(node: &Node) {
    let laptop = tempfile::tempdir().unwrap();
    let from_laptop = |command: &str| node.as_client(laptop.path(), command);
    let probe = "ssh train 'echo $(hostname) $SLURM_JOB_ID'";

    let held = node.user("alice", "sbatch --parsable -H -J train -w gpu02 --gres=gpu:big:1 -o /run/lab/out/%j --wrap 'sleep 3000'").ok();
    let block = from_laptop("ssh alice@login gpuguard ssh-config train --via alice@login >config");
    assert!(
        block.status == 0 && block.stderr.contains("(train) is pending (JobHeldUser)"),
        "{block:?}"
    );
    // Sharing is on for every other host.
    from_laptop("printf 'Host *\\nControlMaster auto\\nControlPath shared-%%n\\nControlPersist 20\\n' >>config").ok();
    from_laptop("sed -i '1i Host login\\nControlPath none' config").ok();
    from_laptop(probe).refused("is pending");
    let early = node.user("alice", "gpuguard ssh-config nothing");
    assert!(early.stderr.contains(&format!("[{held} (train)] is called \"nothing\"")), "{early:?}");
    assert!(early.ok().contains("\nHost nothing\n"));

    node.root(&format!("scontrol release {held}"));
    let peer = node.peer.as_deref().unwrap();
    peer.record(&held);
    peer.record(&node.allocate("alice", slurm_job("-w gpu02 --gres=gpu:big:1 -J 'newer one'")));
    node.user("alice", "gpuguard ssh-config 'newer one'").refused("use the job's id");
    // Her ssh from a job, in another scenario, may have met that node.
    node.edit("/home/alice/.ssh/known_hosts", "rm -f $file");
    node.undo_later("rm -f /home/alice/.ssh/gpuguard_known_hosts");
    let first = from_laptop(probe);
    assert!(first.stderr.contains("gpu02 was unknown, so its host key is now kept"), "{first:?}");
    for mode in [Mode::Pam, Mode::ForceCommand] {
        node.set_mode(mode);
        assert_eq!(from_laptop(probe).quiet(), format!("gpu02 {held}"), "{mode:?}");
    }
    from_laptop("head -c 300000 /dev/urandom >sent; rsync sent train:copy && rsync train:copy back && cmp sent back").quiet();

    node.root(&format!("scancel {held}"));
    let again = node.start("alice", slurm_job("-w gpu01 --gres=gpu:big:1 -J train")).id;
    assert_eq!(from_laptop(probe).ok(), format!("gpu01 {again}"));
    let on_login_node = node.user("alice", "gpuguard ssh-config train >/run/lab/out/config; ssh -F /run/lab/out/config train printenv SLURM_JOB_ID");
    assert_eq!(on_login_node.quiet(), again);
}

fn a_host_block_waits_and_checks_the_nodes_key(node: &Node) {
    let hers = |script: &str| node.user("alice", script);
    let ssh = "ssh -n -F /run/lab/out/config train gpus";
    node.edit(
        "/home/alice/.ssh/known_hosts",
        "as alice sh -c 'ssh-keyscan -H gpu01 >.ssh/known_hosts'",
    );
    node.edit("/home/alice/.ssh/config", &write("$file", "StrictHostKeyChecking yes\n"));
    hers("gpuguard ssh-config train --wait >/run/lab/out/config").ok();
    hers(ssh).refused("is not one of your jobs");

    let his = node.start("bob", gpus(8)).id;
    let job = hers("sbatch --parsable -J train --gres=gpu:1 -o /dev/null --wrap 'sleep 3000'").ok();
    let said = node.root(&format!(
        "cd /run/lab/out; as alice {ssh} >got 2>said & await 'grep -q Resources said'; scancel {his}; wait; cat said got"
    ));
    let waiting =
        format!("gpuguard: job {job} (train) is pending (Resources); waiting for it to run\n");
    assert!(said.contains(&waiting) && said.ends_with("\n0"), "{said}");

    // Another machine's key under the node's name.
    hers("echo gpu01 $(cat .ssh/id_ed25519.pub) >.ssh/known_hosts").ok();
    let forged = hers(ssh);
    assert!(
        forged.status == 255 && forged.stderr.contains("IDENTIFICATION HAS CHANGED"),
        "{forged:?}"
    );
    hers(&format!(": >.ssh/known_hosts; {ssh}")).refused("knows no host key of gpu01");

    hers(&format!(
        "echo @cert-authority gpu01 $(cat .ssh/id_ed25519.pub) >.ssh/known_hosts; {ssh}"
    ))
    .refused("by an authority");

    let unchecked = hers("gpuguard ssh-config train --no-host-key-check >/run/lab/out/config");
    assert!(unchecked.stderr.contains("this block checks no host key"), "{unchecked:?}");
    assert_eq!(hers(ssh).ok(), "0");
    node.set_settings("no_such_key = 1");
    hers(ssh).refused("unknown field `no_such_key`");
}
