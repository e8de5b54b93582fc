//! What a user starts stays in the job, and a login does not cost the job its life.

use gpuguard_lab::{Cluster, Job, Node, gpus, quote, slurm_job};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let kills_whole_steps =
        |_| Cluster { settings: "TaskPluginParam=OOMKillStep".into(), ..Cluster::default() };
    vec![
        scenario!(tmux_screen_and_podman_have_the_jobs_gpus).both_modes().quick_on_v2(),
        scenario!(apptainer_has_the_jobs_gpus)
            .both_modes()
            .only(|cell| cell.image_directory().join("apptainer").exists())
            .full_only(),
        scenario!(a_container_outlives_another_jobs_podman).full_only(),
        scenario!(only_exempt_accounts_can_have_a_process_moved).full_only(),
        scenario!(a_login_is_killed_for_memory_before_the_job).both_modes().quick_on_v1(),
        scenario!(a_login_is_killed_for_memory_before_the_job)
            .on(kills_whole_steps)
            .only(|cell| cell.at_least("24.11") && !cell.v1)
            .full_only(),
    ]
}

/// As sbatch has them from a login, whose user's systemd is running.
const SESSION: &str =
    "export XDG_RUNTIME_DIR=/run/user/1000 DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1000/bus";

const RECOVER: &str =
    "for _ in {1..6}; do podman --storage-driver=vfs system migrate &>/dev/null && break; done";

/// Each of `programs` writes its GPUs to a file called `WHERE-PROGRAM`, and stays.
fn start(programs: &[&str], place: &str) -> String {
    let line = |program: &&str| {
        let work = |out: &str| quote(&format!("gpus >{out}/{place}-{program}; exec sleep 7100"));
        match *program {
            "tmux" => format!("tmux -L {place} new -d {}\n", work("/run/lab/out")),
            "screen" => format!("screen -dm sh -c {}\n", work("/run/lab/out")),
            "podman" => format!("container podman -d --rm -- sh -c {}\n", work("/out")),
            _ => format!("setsid -f container {program} -- sh -c {} &>/dev/null\n", work("/out")),
        }
    };
    programs.iter().map(line).collect()
}

fn check_programs(node: &Node, programs: &[&str]) {
    node.start_all([("bob", gpus(5)), ("alice", gpus(0))]);
    node.ssh("alice", "systemctl --user is-active -q dbus.socket").ok();
    let script = format!("#!/bin/bash\n{SESSION}\n{}exec sleep 3000", start(programs, "batch"));
    let submit = format!(
        "sbatch --parsable --gres=gpu:3 --mem=900 -o /run/lab/out/%j <<<{}",
        quote(&script)
    );
    let job = node.user("alice", &submit).ok();
    let has_written = |place: &str| {
        for program in programs {
            let file = format!("/run/lab/out/{place}-{program}");
            let seen =
                node.root(&format!("await '[ -s {file} ]' || cat /run/lab/out/{job}; cat {file}"));
            assert_eq!(seen, "5,6,7", "{program} from the {place}");
        }
    };
    has_written("batch");
    node.ssh("alice", &start(programs, "login")).ok();
    has_written("login");
    node.wait_for(&format!("[ $(pgrep -cfx 'sleep 7100') = {} ]", 2 * programs.len()));
    node.root(&format!("scancel {job}; await '! pgrep -f \"sleep [7]100\"'"));
    // As users.md says, for a container that was killed with its job.
    if programs.contains(&"podman") {
        assert_eq!(
            node.ssh("alice", &format!("{RECOVER}; container podman --rm -- gpus")).ok(),
            "none"
        );
    }
}

fn tmux_screen_and_podman_have_the_jobs_gpus(node: &Node) {
    node.undo_later("pkill -f 'sleep [7]100' || true");
    check_programs(node, &["tmux", "screen", "podman"]);
}

fn apptainer_has_the_jobs_gpus(node: &Node) {
    check_programs(node, &["apptainer"]);
}

fn a_container_outlives_another_jobs_podman(node: &Node) {
    let ask = slurm_job("--gres=gpu:1 --mem=900");
    let [first, second] = node.start_all([("alice", ask), ("alice", ask)]);
    let within = |Job { id, .. }: &Job, command: &str| {
        node.ssh_with(&["-o", &format!("SetEnv=GPUGUARD_JOB={id}")], "alice", command).ok()
    };
    within(&first, "container podman -d --rm -- sleep 7101");
    let kept = within(&second, "container podman -d --rm -- sleep 7102");
    node.root(&format!(
        "scancel {}; await '! pgrep -f \"sleep [7]101\"'; pgrep -fx 'sleep 7102'",
        first.id
    ));
    assert_eq!(within(&second, &format!("podman --storage-driver=vfs exec {kept} gpus")), "1");
    assert_eq!(within(&second, "container podman --rm -- gpus"), "1");
    within(&second, &format!("podman --storage-driver=vfs rm -ft0 {kept}; {RECOVER}"));
}

fn only_exempt_accounts_can_have_a_process_moved(node: &Node) {
    node.start_all([("alice", gpus(1)), ("admin", gpus(1))]);
    let in_a_scope = "systemd-run -q --user --scope cat /proc/self/cgroup";
    let hers = node.ssh("alice", in_a_scope);
    assert!(hers.status != 0 && hers.stdout.is_empty(), "{hers:?}");
    assert!(node.ssh("admin", in_a_scope).ok().contains("user@1003.service"));
    let service = "busctl --user status >/dev/null && systemd-run -q --user --wait --pipe gpus";
    assert_eq!(node.ssh("alice", service).ok(), "none");

    node.undo_later("gpuguard setup --apply");
    let advice = "advice  bus: users can have systemd move processes out of their jobs";
    assert!(!node.root("gpuguard doctor").contains(" bus: "));
    let remove = "rm /etc/dbus-1/system.d/gpuguard.conf; systemctl reload dbus; gpuguard doctor";
    assert!(node.root(remove).contains(advice));
    assert!(node.ssh("alice", in_a_scope).ok().contains("user@1000.service"));
}

fn a_login_is_killed_for_memory_before_the_job(node: &Node) {
    // The job holds more than the login will have when the limit is met.
    let script = "#!/bin/bash\nset -o pipefail\ndd if=/dev/zero bs=200M count=1 |
        { head -c1 >/run/lab/out/$SLURM_JOB_ID; until [ -e /run/lab/out/stop ]; do sleep 0.5; done; cat; }";
    let after_a_greedy_login = || {
        let job = node
            .user(
                "alice",
                &format!("sbatch --parsable --mem=300 -o /dev/null <<<{}", quote(script)),
            )
            .ok();
        node.wait_for(&format!("[ -s /run/lab/out/{job} ]"));
        let login = node.ssh("alice", "dd if=/dev/zero of=/dev/null bs=150M count=1; echo $?");
        let state = node.root(&format!(
            "touch /run/lab/out/stop; await no_jobs; rm /run/lab/out/stop; squeue -h -t all -j {job} -o %T"
        ));
        (login.stdout, state)
    };
    assert_eq!(after_a_greedy_login(), ("137\n".into(), "COMPLETED".into()));
    node.set_settings("oom_kills_logins_first = false");
    assert_eq!(after_a_greedy_login().1, "OUT_OF_MEMORY");

    node.set_settings("");
    node.start("alice", gpus(0));
    assert_eq!(node.ssh("alice", "choom -n 0 -- cat /proc/self/oom_score_adj").quiet(), "0");
}
