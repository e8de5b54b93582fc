//! `gpuguard-adopt`: sshd's ForceCommand. It is setuid root until `privileged::enter` returns.

mod agent;
mod arguments;
mod motd;
mod privileged;
mod session;
#[allow(unsafe_code)]
mod sys;
mod user_rc;

use std::io::Write;
use std::process::ExitCode;

use gpuguard_core::login::Visitor;
use gpuguard_core::sys::syslog;

use arguments::Parsed;
use privileged::give_up_root;

fn main() -> ExitCode {
    syslog::set_name(c"gpuguard-adopt");
    gpuguard_core::log::install(syslog::write);
    let mut visitor = Visitor { user: format!("uid {}", sys::real_uid()).into(), source: None };
    let outcome = match arguments::parse(std::env::args_os().skip(1)) {
        Ok(Parsed::Run(request)) => privileged::enter(&request, &mut visitor)
            .and_then(|entered| session::run(&request, entered, &visitor)),
        Ok(Parsed::Print(text)) => give_up_root().map(|()| tell(std::io::stdout(), text, 0)),
        Ok(Parsed::HoldAgent { login }) => give_up_root().map(|()| {
            agent::hold_while_in_use(login);
            ExitCode::SUCCESS
        }),
        Err(error) => give_up_root().map(|()| {
            let error = gpuguard_core::log::printable(&error.to_string());
            tell(
                std::io::stderr(),
                &format!("gpuguard: {error:.200}; see gpuguard-adopt --help."),
                2,
            )
        }),
    };
    outcome.unwrap_or_else(|refusal| {
        visitor.refused(&refusal);
        tell(std::io::stderr(), &refusal.sentence(), 1)
    })
}

fn tell(mut stream: impl Write, line: &str, status: u8) -> ExitCode {
    let _ = stream.write_all(format!("{line}\n").as_bytes());
    status.into()
}
