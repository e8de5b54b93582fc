//! The scenarios: gpuguard on real nodes, with real Slurm, sshd, PAM, systemd and cgroups.
//! The GPUs are device nodes with no driver, so the kernel's verdict is real and CUDA is absent.

mod choice;
mod differential;
mod doctor;
mod faults;
mod fence;
mod healing;
mod helper;
mod history;
mod keys;
mod layouts;
mod login;
mod namespaces;
mod notices;
mod operating;
mod package;
mod pam;
mod pam_stacks;
mod pbs;
mod pbs_node;
mod records;
mod replay;
mod runner;
mod selinux;
mod setup;
mod shell;
mod slurm_sites;
mod soak;
mod ssh_sites;
mod staying;
mod unnoticed;
mod upgrade;
mod users;

fn main() -> std::process::ExitCode {
    let groups = [
        login::all,
        records::all,
        layouts::all,
        keys::all,
        pam::all,
        namespaces::all,
        helper::all,
        faults::all,
        fence::all,
        choice::all,
        users::all,
        shell::all,
        staying::all,
        notices::all,
        unnoticed::all,
        setup::all,
        doctor::all,
        package::all,
        differential::all,
        healing::all,
        slurm_sites::all,
        ssh_sites::all,
        pam_stacks::all,
        selinux::all,
        upgrade::all,
        operating::all,
        history::all,
        replay::all,
        pbs::all,
        pbs_node::all,
        soak::all,
    ];
    runner::main(&groups.map(|group| group()).concat())
}
