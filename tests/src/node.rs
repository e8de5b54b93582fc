//! A running node, as the scenarios see it.

use std::cell::RefCell;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::setup::{Cluster, Mode, Setup, example, write};
use crate::vm::{Vm, free_ports};
use crate::{Ask, Cell, Output, Site, install, quote};

pub struct Node {
    vm: Vm,
    /// gpu02, where the cluster has two nodes.
    pub peer: Option<Box<Node>>,
    /// The hard site's controller and login host.
    pub head: Option<Box<Node>>,
    cluster: RefCell<Option<Cluster>>,
    mode: RefCell<Option<Mode>>,
    undo: RefCell<Vec<String>>,
}

#[derive(Debug, Clone)]
pub struct Job {
    pub id: String,
    /// The GPU files that the job's batch script could use.
    pub batch_gpus: String,
}

impl Node {
    /// With `keep`, the machine outlives this process and the next such call finds it running.
    pub fn boot(cell: Cell, keep: bool) -> Self {
        if cell.site != Site::Hard {
            return Self::once_up(Vm::start(cell, 1, None, keep));
        }
        let [mut node, head] = Self::boot_two(cell, keep);
        head.root("await 'systemctl is-active -q lab-directory nfs-server'; mountpoint -q /home || mount --bind /srv/home /home");
        for machine in [&head, &node] {
            machine.root("systemctl start sssd; await 'getent passwd alice'");
        }
        node.root("await 'mountpoint -q /home || mount -t nfs4 head:/ /home'");
        node.head = Some(Box::new(head));
        node
    }

    pub fn boot_pair(cell: Cell) -> Self {
        let [mut node, peer] = Self::boot_two(cell, false);
        node.peer = Some(Box::new(peer));
        node
    }

    fn boot_two(cell: Cell, keep: bool) -> [Self; 2] {
        let [cable] = free_ports();
        let machines = [1, 2].map(|number| Vm::start(cell, number, Some(cable), keep));
        std::thread::scope(|scope| {
            machines
                .map(|vm| scope.spawn(|| Self::once_up(vm)))
                .map(|booting| booting.join().unwrap())
        })
    }

    fn once_up(vm: Vm) -> Self {
        vm.wait_until("systemctl is-active -q multi-user.target");
        install::install(&vm);
        let node = Self {
            vm,
            peer: None,
            head: None,
            cluster: None.into(),
            mode: None.into(),
            undo: Vec::new().into(),
        };
        // Starting a user's manager for each login would take longer than the login.
        node.root(&write(
            "/etc/systemd/logind.conf.d/lab.conf",
            "[Login]\nUserStopDelaySec=infinity\n",
        ));
        // Scenarios restart these faster than systemd allows.
        for unit in ["slurmd", "slurmctld", "ssh", "cron", "systemd-logind"] {
            let drop_in = format!("/etc/systemd/system/{unit}.service.d/lab-restarts.conf");
            node.root(&write(&drop_in, "[Unit]\nStartLimitIntervalSec=0\n"));
        }
        node.root("systemctl daemon-reload; systemctl restart systemd-logind");
        node
    }

    pub fn cell(&self) -> Cell {
        self.vm.cell
    }

    pub fn mode(&self) -> Mode {
        self.mode.borrow().expect("the node is not set up")
    }

    pub fn constrains_devices(&self) -> bool {
        self.cluster.borrow().as_ref().is_some_and(|cluster| cluster.constrain_devices)
    }

    pub fn set_up(&self, setup: &Setup) {
        self.set_cluster(&setup.cluster);
        self.set_mode(setup.mode);
    }

    pub fn set_mode(&self, mode: Mode) {
        for node in self.all().filter(|node| node.mode.take() != Some(mode)) {
            node.root(&mode.script(&self.usual_settings()));
        }
        self.all().for_each(|node| *node.mode.borrow_mut() = Some(mode));
    }

    pub fn set_cluster(&self, cluster: &Cluster) {
        let mut cluster = Cluster { two_nodes: self.peer.is_some(), ..cluster.clone() };
        if self.head.is_some() {
            cluster = cluster.on_the_hard_site();
        }
        let is_current = self.cluster.take().as_ref() == Some(&cluster);
        if let Some(prefix) = self.cell().pbs.filter(|_| !is_current) {
            self.all().for_each(|node| drop(node.root(&format!("start_pbs {}", quote(prefix)))));
            self.root(if cluster.two_nodes {
                "prepare_server gpu01 gpu02"
            } else {
                "prepare_server gpu01"
            });
            self.all().for_each(|node| drop(node.root("await_hooks")));
        } else if !is_current {
            let controller = self.head.as_deref().unwrap_or(self);
            controller.root(&cluster.script(true));
            for node in self.all().filter(|node| !std::ptr::eq(*node, controller)) {
                node.root(&cluster.script(false));
            }
            self.root("await '[ \"$(sinfo -h -p gpu -o %t)\" = idle ]'");
            self.all().for_each(|node| drop(node.root("await_slurmd")));
        }
        *self.cluster.borrow_mut() = Some(cluster);
    }

    /// Makes the next scenario set everything up afresh, after one that changes Slurm or PAM by hand.
    pub fn taint(&self) {
        self.undo_later(TAINT);
    }

    /// Runs `script` when the scenario is over, whether or not it passed.
    pub fn undo_later(&self, script: &str) {
        self.undo.borrow_mut().push(script.to_owned());
    }

    /// Ends every job, and checks what no scenario may break: no node is drained, no hook panicked.
    pub fn tidy(&self) {
        let mut tainted = false;
        for node in self.all() {
            let undo = node.undo.take();
            tainted |= undo.iter().any(|script| script == TAINT);
            if !undo.is_empty() {
                node.root(&undo.into_iter().rev().map(|script| script + "\n").collect::<String>());
            }
        }
        self.end_jobs();
        for node in self.all() {
            let drained = node.root("rm -rf /run/lab/out/*; drained_nodes");
            assert_eq!(drained, "");
        }
        if tainted {
            self.all().for_each(|node| drop((node.cluster.take(), node.mode.take())));
        }
    }

    pub fn end_jobs(&self) {
        self.root("cancel_all; await no_jobs");
    }

    pub fn reboot(&self) {
        self.boot_again("systemctl reboot");
    }

    /// Nothing is shut down, though what was written is on the disk.
    pub fn crash(&self) {
        self.boot_again(
            "journalctl --sync; sync; (sleep 1; echo b >/proc/sysrq-trigger) &>/dev/null &",
        );
    }

    fn boot_again(&self, script: &str) {
        let boot = self.root("cat /proc/sys/kernel/random/boot_id");
        self.try_root(script);
        self.vm.wait_until(&format!("! grep -q {boot} /proc/sys/kernel/random/boot_id && systemctl is-active -q multi-user.target"));
    }

    /// Runs a script as root, with tests/guest/lab.sh. It must succeed.
    #[track_caller]
    pub fn root(&self, script: &str) -> String {
        let output = self.try_root(script);
        assert!(output.status == 0, "as root: {script}\n{output:?}");
        output.ok()
    }

    pub fn try_root(&self, script: &str) -> Output {
        self.vm.control(&format!("set -e; . /usr/local/lib/lab.sh\n{script}"))
    }

    /// Runs a script as `user` with no ssh and no PAM.
    pub fn user(&self, user: &str, script: &str) -> Output {
        self.try_root(&format!("as {user} bash -c {}", quote(script)))
    }

    #[track_caller]
    pub fn wait_for(&self, condition: &str) {
        self.root(&format!("await {}", quote(condition)));
    }

    /// ssh, scp or sftp on the host, which knows this node as `node`.
    pub fn client(&self, program: &str) -> Command {
        self.vm.client(program)
    }

    /// Runs a script on the host, in `directory`, where ssh and all that is built on it know the hosts
    /// `node`, `login` and `control`. A file `config` there comes before the lab's own.
    pub fn as_client(&self, directory: &Path, script: &str) -> Output {
        let (here, labs) = (directory.display(), self.ssh_config());
        let prepare = format!(
            "mkdir -p bin; printf 'Include {here}/config\\nInclude {}\\n' >bin/config
             for program in ssh scp sftp; do
                 printf '#!/bin/sh\\nexec /usr/bin/%s -F {here}/bin/config \"$@\"\\n' $program >bin/$program; chmod +x bin/$program
             done; PATH={here}/bin:$PATH\n",
            labs.display()
        );
        let mut bash = Command::new("timeout");
        bash.args(["900", "bash", "-c", &(prepare + script)])
            .current_dir(directory)
            .env_remove("SSH_AUTH_SOCK");
        Output::of(&mut bash, &[])
    }

    /// Copies the tree under `directory` onto the node's root.
    pub fn unpack(&self, directory: &Path) {
        install::unpack(&self.vm, directory);
    }

    pub fn ssh_config(&self) -> std::path::PathBuf {
        self.vm.ssh_config()
    }

    pub fn ssh(&self, user: &str, command: &str) -> Output {
        self.ssh_with(&[], user, command)
    }

    pub fn ssh_with(&self, options: &[&str], user: &str, command: &str) -> Output {
        let command = Some(command).filter(|command| !command.is_empty());
        Output::of(self.client("ssh").args(options).arg(format!("{user}@node")).args(command), &[])
    }

    /// A login that stays open until its job, or the caller, ends it.
    pub fn ssh_in_background(&self, user: &str, command: &str) -> Child {
        let mut ssh = self.client("ssh");
        ssh.arg(format!("{user}@node"))
            .arg(command)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        ssh.spawn().unwrap()
    }

    /// What a login of `user` can open, and what CUDA is told: `5,6,7 cuda=0,1,2`.
    #[track_caller]
    pub fn view(&self, user: &str) -> String {
        self.ssh(user, "echo $(gpus) cuda=${CUDA_VISIBLE_DEVICES-unset}").quiet()
    }

    /// Starts a batch job that sleeps, and waits until its script is running.
    #[track_caller]
    pub fn start(&self, user: &str, ask: Ask) -> Job {
        let [job] = self.start_all([(user, ask)]);
        job
    }

    /// The jobs are submitted, and so given their GPUs, in this order.
    #[track_caller]
    pub fn start_all<const COUNT: usize>(&self, jobs: [(&str, Ask); COUNT]) -> [Job; COUNT] {
        self.start_many(&jobs).try_into().unwrap()
    }

    #[track_caller]
    pub fn start_many(&self, jobs: &[(&str, Ask)]) -> Vec<Job> {
        let submit = |(user, ask): &(&str, Ask)| {
            let options = if self.cell().pbs.is_some() { ask.pbs_options() } else { ask.options() };
            format!("ids+=($(submit {user} {options}))\n")
        };
        let wait = "for id in ${ids[@]}; do await \"[ -s /run/lab/out/$id ]\"; echo $id $(</run/lab/out/$id); done";
        let started = self.root(&(jobs.iter().map(submit).collect::<String>() + wait));
        let job = |line: &str| {
            line.split_once(' ')
                .map(|(id, gpus)| Job { id: id.into(), batch_gpus: gpus.into() })
                .unwrap()
        };
        started.lines().map(job).collect()
    }

    /// A job that runs nothing. Gives its id.
    #[track_caller]
    pub fn allocate(&self, user: &str, ask: Ask) -> String {
        let options = ask.options();
        let said = self.root(&format!("as {user} salloc --no-shell {options} 2>&1"));
        said.split("Granted job allocation ").nth(1).unwrap().lines().next().unwrap().to_owned()
    }

    #[track_caller]
    pub fn record(&self, job: &str) -> serde_json::Value {
        self.wait_for(&format!("[ -f /run/gpuguard/jobs/*/{job}.json ]"));
        serde_json::from_str(&self.root(&format!("cat /run/gpuguard/jobs/*/{job}.json"))).unwrap()
    }

    /// Puts `text` in the place of gpuguard.toml until the scenario is over.
    pub fn set_settings(&self, text: &str) {
        self.undo_later(&write("/etc/gpuguard/gpuguard.toml", &self.usual_settings()));
        self.root(&write("/etc/gpuguard/gpuguard.toml", text));
    }

    /// The hard site's directory lists no members, so there the administrator is named, as doctor advises.
    fn usual_settings(&self) -> String {
        let users =
            if self.head.is_some() { "exempt_users = ['admin']" } else { "exempt_users = []" };
        example("gpuguard.toml").replace("exempt_users = []", users)
    }

    /// Keeps slurmd from mending what a scenario has damaged, until `resume_slurmd` or the scenario's end.
    pub fn pause_slurmd(&self) {
        self.undo_later(RESUME_SLURMD);
        self.root("await_slurmd; pkill -STOP -x slurmd");
    }

    pub fn resume_slurmd(&self) {
        self.root(RESUME_SLURMD);
    }

    /// The file behind one of Slurm's commands.
    pub fn slurms(&self, command: &str) -> String {
        self.root(&format!("readlink -f $(command -v {command})"))
    }

    /// Changes a file until the scenario is over. `script` finds its path in `$file`.
    pub fn edit(&self, path: &str, script: &str) {
        let saved = format!("/var/tmp/saved-{}", self.undo.borrow().len());
        self.root(&format!("file={path}; rm -f {saved}; [ ! -e $file ] || cp -a $file {saved}"));
        self.undo_later(&format!("rm -rf {path}; [ ! -e {saved} ] || mv {saved} {path}"));
        self.root(&format!("file={path}\n{script}"));
    }

    /// Adds to sshd's configuration until the scenario is over.
    pub fn set_sshd(&self, text: &str) {
        self.undo_later("rm -f /etc/ssh/sshd_config.d/0-lab.conf; reload_sshd");
        self.root(&(write("/etc/ssh/sshd_config.d/0-lab.conf", text) + "reload_sshd"));
    }

    /// The end of the logs, for the report of a failure.
    pub fn logs(&self) -> String {
        self.try_root("grep -shE 'error|gpuguard' /var/log/slurm/slurmd.log /var/spool/pbs/mom_logs/* | tail -n 5; journalctl -q -n 300 | grep -iE 'gpuguard|error|fatal' | tail -n 6").stdout
    }

    fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.peer.as_deref())
    }
}

const RESUME_SLURMD: &str = "pkill -CONT -x slurmd || true";
const TAINT: &str = ": tainted";
