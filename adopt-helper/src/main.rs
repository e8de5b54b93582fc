//! `gpuguard-adopt`: sshd's ForceCommand. It is setuid root until `as_root::run` returns.

mod admission;
mod agent;
mod arguments;
#[allow(unsafe_code)]
mod as_root;
mod dialect;
mod launch;
mod motd;
mod session;
#[allow(unsafe_code)]
mod sys;
mod tell;
mod user_rc;

fn main() -> std::process::ExitCode {
    // `decide` runs in a child that has given up root.
    let entered = as_root::run(admission::decide);
    session::run(entered)
}
