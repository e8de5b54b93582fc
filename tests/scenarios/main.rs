//! The scenarios: gpuguard on real nodes, with real Slurm, sshd, PAM, systemd and cgroups.
//! The GPUs are device nodes with no driver, so the kernel's verdict is real and CUDA is absent.

mod choice;
mod differential;
mod doctor;
mod faults;
mod fence;
mod helper;
mod keys;
mod layouts;
mod login;
mod namespaces;
mod package;
mod pam;
mod records;
mod runner;
mod setup;
mod soak;
mod unnoticed;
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
        unnoticed::all,
        setup::all,
        doctor::all,
        package::all,
        differential::all,
        soak::all,
    ];
    runner::main(&groups.map(|group| group()).concat())
}
