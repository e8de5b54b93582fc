//! The right job, where a user has several on the node.

use gpuguard_lab::{Cluster, Job, Mode, Node, Output, gpus, slurm_job, write};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let slow_prolog = |_| Cluster::holding_in("prolog");
    vec![
        scenario!(a_login_can_name_its_job).quick_on_v2().constrained_or_not(),
        scenario!(a_saved_choice_ends_with_its_job)
            .quick_on_v1()
            .modes(&[Mode::Pam, Mode::ForceCommand])
            .on_every_site(),
        scenario!(one_line_tells_of_a_choice_and_of_servers).quick_on_v2().both_modes(),
        scenario!(a_login_waits_for_a_job_that_is_starting)
            .quick_on_v1()
            .both_modes()
            .on(slow_prolog),
        scenario!(the_caller_is_asked_for_as_the_user_and_not_waited_on)
            .quick_on_v1()
            .modes(&[Mode::Pam]),
        scenario!(no_program_comes_from_a_recorded_pid).quick_on_v2().modes(&[Mode::Pam]),
        scenario!(ssh_from_a_job_stays_in_that_job).two_nodes().on(crate::layouts::two_nodes),
    ]
}

pub const WHERE: &str = "echo ${SLURM_JOB_ID-outside} $(gpus) cuda=$CUDA_VISIBLE_DEVICES";

/// train holds IDX 0 to 2, and its steps 0 and 1 one each. eval is newer, with IDX 3.
pub fn start_train_and_eval(node: &Node) -> [Job; 2] {
    let train = node.start("alice", slurm_job("--gres=gpu:3 -n2 -t 30 -J train.sh"));
    let eval = node.start("alice", gpus(1).named("eval"));
    let step = |number: u8| {
        format!(
            "as alice srun --jobid {0} --exact --mem=20 -n1 --gres=gpu:1 sleep 3000 &>/dev/null &
             await \"grep -qs '\\\"{number}\\\":{{' /run/gpuguard/jobs/1000/{0}.json\"\n",
            train.id
        )
    };
    node.root(&(step(0) + &step(1)));
    [train, eval]
}

fn naming(node: &Node, job: &str) -> Output {
    node.ssh_with(&["-o", &format!("SetEnv=GPUGUARD_JOB={job}")], "alice", WHERE)
}

fn a_login_can_name_its_job(node: &Node) {
    let [Job { id: train, .. }, eval] = start_train_and_eval(node);
    let bob = node.start("bob", gpus(1).named("secret"));
    let array = node.user("alice", "sbatch --parsable -J sweep -a 3-4 --gres=gpu:1 -o /run/lab/out/task%a --wrap 'echo $SLURM_JOB_ID $SLURM_JOB_GPUS; sleep 3000'").ok();
    let task = node.root(
        "await '[ -s /run/lab/out/task3 ] && [ -s /run/lab/out/task4 ]'; cat /run/lab/out/task3",
    );

    assert_eq!(naming(node, &train).quiet(), format!("{train} 0,1,2 cuda=0,1,2"));
    assert_eq!(naming(node, "eval").quiet(), format!("{} 3 cuda=0", eval.id));
    assert_eq!(naming(node, &format!("{array}_3")).quiet(), format!("{task} cuda=0"));
    assert_eq!(naming(node, "train.sh.1").quiet(), format!("{train} 0,1,2 cuda=1"));
    assert_eq!(node.ssh("alice", "gpuguard-adopt --job eval -- gpus").quiet(), "3");

    for foreign in [&bob.id, "secret"] {
        naming(node, foreign).refused(&format!("{} (eval), {train} (train.sh)]", eval.id));
    }
    naming(node, "sweep").refused(&format!("({array}_4 sweep)"));
    naming(node, "eval.7").refused("running steps: [batch]");
    naming(node, &"x".repeat(1025)).refused("at most 1024 bytes");
    naming(node, "none").refused("admits no login outside a job");
    node.set_settings("no_job = 'admit'");
    assert_eq!(naming(node, "none").quiet(), "outside none cuda=");
    node.wait_for(&format!(
        "journalctl -q -n 40 -t gpuguard-adopt | grep -q 'outcome=admitted user=\"alice\" source=10.0.2.2 job={train} why=asked gpus=\"0,1,2\"$'"
    ));
}

fn a_saved_choice_ends_with_its_job(node: &Node) {
    let [Job { id: train, .. }, Job { id: eval, .. }] = start_train_and_eval(node);
    let newest = format!("{eval} 3 cuda=0");
    let login = || node.ssh("alice", WHERE).quiet();
    assert_eq!(login(), newest);
    assert!(
        node.ssh("alice", "gpuguard use train.sh.1")
            .quiet()
            .contains(&format!("enter job {train} (train.sh)"))
    );
    assert_eq!(login(), format!("{train} 0,1,2 cuda=1"));
    if node.mode() == Mode::ForceCommand {
        let calling = |job: &str| {
            node.ssh_with(&["-o", &format!("SetEnv=SLURM_JOB_ID={job}")], "alice", WHERE)
        };
        assert_eq!([naming(node, "eval").quiet(), calling(&eval).quiet()], [&*newest; 2]);
        assert_eq!(calling("999").quiet(), format!("{train} 0,1,2 cuda=1"));
    }
    node.user("alice", "gpuguard use nothing").refused("is not one of your jobs");

    // Her choice is hers alone to set, holds no data, and cannot name another's job.
    node.start("bob", gpus(1).named("his"));
    node.user("bob", "gpuguard use his && ! touch /run/gpuguard/jobs/1000/.choice").ok();
    node.user("alice", "cd /run/gpuguard/jobs/1000; chmod 600 .choice; ! echo data >.choice").ok();
    node.root("cd /run/gpuguard/jobs; touch -r 1001/.choice 1000/.choice");
    assert_eq!(login(), newest);

    let third = node.allocate("alice", gpus(0));
    node.record(&third);
    node.user("alice", &format!("gpuguard use {third}")).ok();
    assert_eq!(login(), format!("{third} none cuda="));
    node.root(&format!("scancel {third}; await '[ ! -e /run/gpuguard/jobs/1000/{third}.json ]'"));
    assert_eq!(login(), newest);
}

fn one_line_tells_of_a_choice_and_of_servers(node: &Node) {
    let told = || {
        let seen = Output::of(node.client("ssh").args(["-tt", "alice@node"]), b"exit\n").ok();
        seen.lines().filter(|line| line.contains("gpuguard:")).collect::<Vec<_>>().join("\n")
    };
    let first = node.start("alice", gpus(1)).id;
    assert_eq!(told(), "");
    let servers = "tmux new -d; mkdir -p .vscode-server; cp /bin/sleep .vscode-server/node
        setsid .vscode-server/node 3000 &>/dev/null </dev/null &";
    node.undo_later("rm -rf /home/alice/.vscode-server");
    node.ssh("alice", servers).quiet();

    let second = node.start("alice", gpus(2).named("new\x1b[2J").for_minutes(25 * 60 + 30)).id;
    node.wait_for(&format!("grep -q '\"ends_ms\":[0-9]' /run/gpuguard/jobs/1000/{second}.json"));
    let how = match node.mode() {
        Mode::Pam => "run `gpuguard use JOB` and log in again",
        _ => "log in with `ssh -o SetEnv=GPUGUARD_JOB=JOB`",
    };
    let [editor, tmux] = ["VS Code", "tmux"]
        .map(|kind| format!("your {kind} server is in job {first} and serves from there"));
    assert_eq!(
        told(),
        format!(
            "gpuguard: you are in job {second} (new\\u{{1b}}[2J) with 1 day 1 hour left and 2 GPUs, numbered 0,1; {editor}; {tmux}. For another job, see `gpuguard status` and {how}."
        )
    );
    assert_eq!(node.ssh_with(&["-tt", "-q"], "alice", "gpus").quiet(), "1,2");

    // With a server of its own in each job, there is nothing to warn of.
    let status = node.ssh("alice", "gpuguard status | grep -c server; tmux -L $SLURM_JOB_ID new -d; gpuguard status | grep server");
    assert_eq!(status.quiet(), format!("2\nWarning: {editor}"));
}

fn a_login_waits_for_a_job_that_is_starting(node: &Node) {
    node.undo_later("rm -f /run/lab/out/hold");
    let job = node.root(
        "touch /run/lab/out/hold; as alice sbatch --parsable -J late --gres=gpu:1 -o /dev/null --wrap 'sleep 3000'
         await '[ -e /run/lab/out/prolog ]'",
    );
    node.set_settings("start_wait_seconds = 0");
    node.ssh("alice", "gpus").refused(&format!("job {job} is still starting"));

    node.set_settings("start_wait_seconds = 60");
    let ssh = "as alice ssh -n -o SetEnv=GPUGUARD_JOB=late localhost gpus &>/run/lab/out/login &";
    // While Alice waits, in system call 230, Carol is answered.
    node.root(&format!("{ssh} await 'grep -qs ^230 $(pgrep -f \"^sshd.*alice\" | sed \"s|.*|/proc/&/syscall|\") /dev/null'"));
    node.ssh("carol", "gpus").refused("you have no running job");
    assert_eq!(
        node.root("cd /run/lab/out; cat login; rm hold; await '[ -s login ]'; cat login"),
        "0"
    );
}

fn the_caller_is_asked_for_as_the_user_and_not_waited_on(node: &Node) {
    let hanging = "#!/bin/sh\n[ $1 = callerid ] || exit 1\n(echo $(id -un) $(ls /proc/self/fd) >>/run/lab/out/asked) &\nexec sleep 3000\n";
    let local_login = || node.user("alice", "ssh -n localhost printenv SLURM_JOB_ID").quiet();
    let first = node.start("alice", gpus(0)).id;
    node.edit(
        &node.slurms("scontrol"),
        &format!("rm $file; {}chmod +x $file", write("$file", hanging)),
    );
    assert_eq!(local_login(), first);

    // Jobs that are on this node alone cannot have made a connection from another machine.
    let second = node.start("alice", gpus(0)).id;
    assert_eq!(node.ssh("alice", "printenv SLURM_JOB_ID").quiet(), second);
    node.root("[ ! -e /run/lab/out/asked ]");
    assert_eq!(local_login(), second);
    // Descriptor 3 is ls's own.
    assert_eq!(
        node.root("await '[ -s /run/lab/out/asked ]'; cat /run/lab/out/asked"),
        "alice 0 1 2 3"
    );
}

fn ssh_from_a_job_stays_in_that_job(node: &Node) {
    let peer = node.peer.as_deref().unwrap();
    let wide = node.start("alice", slurm_job("-N2 --gres=gpu:big:1")).id;
    let parts = node
        .start("alice", slurm_job("-w gpu01 --gres=gpu:small:1 : -w gpu02 --gres=gpu:small:1"))
        .id;
    let second_part = (parts.parse::<u32>().unwrap() + 1).to_string();
    let newest = node.allocate("alice", slurm_job("-w gpu02 --gres=gpu:big:1"));
    peer.record(&newest);
    assert_eq!(peer.record(&second_part)["member"], format!("{parts}+1"));
    assert_eq!(naming(peer, &format!("{parts}+1")).quiet(), format!("{second_part} 0 cuda=0"));

    for mode in [Mode::ForceCommand, Mode::Pam] {
        node.set_mode(mode);
        // An emulated node may need more than the usual second to name the caller.
        peer.set_settings("exempt_groups = ['gpuadmin']\ncaller_wait_seconds = 60");
        assert_eq!(peer.ssh("alice", "echo $SLURM_JOB_ID").quiet(), newest);
        for (caller, expected) in [(&wide, &wide), (&parts, &second_part)] {
            node.user("alice", &format!("gpuguard use {caller}")).ok();
            assert_eq!(
                node.ssh("alice", "ssh gpu02 printenv SLURM_JOB_ID").quiet(),
                *expected,
                "{mode:?}"
            );
        }
    }
}

fn no_program_comes_from_a_recorded_pid(node: &Node) {
    let [older, newest] = [(); 2].map(|()| node.start("alice", gpus(0)).id);
    let local_login = || node.user("alice", "ssh -n localhost printenv SLURM_JOB_ID").quiet();
    assert_eq!(local_login(), newest);
    node.pause_slurmd();
    node.undo_later("pkill -fx 'his/sbin/sleep 7009'; rm -r /var/tmp/his");
    let marker = write("his/bin/scontrol", "#!/bin/sh\ntouch /run/lab/out/ran\n");
    node.user("bob", &format!("cd /var/tmp; {marker}chmod +x his/bin/*; install -D /bin/sleep his/sbin/sleep; his/sbin/sleep 7009 &>/dev/null &")).ok();
    // As if the job's slurmstepd had died, and its pid had gone to him.
    node.root(&format!(
        "await 'pid=$(pgrep -fx \"his/sbin/sleep 7009\")'; sed -i -E \"s/(supervisor.:..pid.:)[0-9]+/\\1$pid/\" /run/gpuguard/jobs/1000/{newest}.json"
    ));
    assert_eq!(local_login(), older);
    node.root("[ ! -e /run/lab/out/ran ]");
}
