//! `gpuguard-adopt`: sshd's ForceCommand. It is setuid root until `privileged::enter` returns.

mod agent;
mod arguments;
mod environment;
mod privileged;
mod session;
#[allow(unsafe_code)]
mod sys;

use std::io::Write;
use std::process::ExitCode;

use gpuguard_core::sys::syslog;

fn main() -> ExitCode {
    syslog::set_name(c"gpuguard-adopt");
    gpuguard_core::log::install(syslog::write);
    let request = match arguments::parse(std::env::args_os().skip(1)) {
        Ok(arguments::Parsed::Run(request)) => request,
        Ok(arguments::Parsed::Print(text)) => return tell(std::io::stdout(), text, 0),
        Err(error) => {
            let error = gpuguard_core::log::printable(&error.to_string());
            return tell(
                std::io::stderr(),
                &format!("gpuguard: {error}; see gpuguard-adopt --help."),
                2,
            );
        }
    };
    let mut user = format!("uid {}", sys::real_uid()).into();
    match privileged::enter(&request, &mut user).and_then(|entered| session::run(&request, entered))
    {
        Ok(status) => status,
        Err(refusal) => {
            refusal.log(&user);
            tell(std::io::stderr(), &refusal.sentence(), 1)
        }
    }
}

fn tell(mut stream: impl Write, line: &str, status: u8) -> ExitCode {
    let _ = stream.write_all(format!("{line}\n").as_bytes());
    status.into()
}
