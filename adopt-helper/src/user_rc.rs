//! ~/.ssh/rc, which sshd skips under any ForceCommand.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::process::{Command, Stdio};

use gpuguard_login::environment::Environment;

use crate::launch::Launch;

/// As sshd does: by `sh` through the user's shell, with the X11 cookie as its only input.
pub fn run(Launch { home, shell, environment, forwards_x11, .. }: &Launch) {
    let script = Path::new(home).join(".ssh/rc");
    if !script.exists() {
        return;
    }
    let cookie = forwards_x11.then(|| x11_cookie(environment)).flatten().unwrap_or_default();
    let line = OsString::from_vec([b"/bin/sh ", script.as_os_str().as_encoded_bytes()].concat());
    let mut shell = Command::new(shell);
    shell.arg("-c").arg(line).env_clear().envs(environment.0.clone()).stdin(Stdio::piped());
    if let Ok(mut child) = shell.spawn() {
        let _ = child.stdin.take().map(|mut input| input.write_all(cookie.as_bytes()));
        let _ = child.wait();
    }
}

/// `PROTOCOL COOKIE`. Seeing no script to run, sshd has handed it to xauth.
fn x11_cookie(environment: &Environment) -> Option<String> {
    let display = environment.text("DISPLAY")?.replacen("localhost:", "unix:", 1);
    let mut xauth = Command::new("xauth");
    xauth.args(["list", &display]).env_clear().envs(environment.0.clone());
    let listed = String::from_utf8(xauth.output().ok()?.stdout).ok()?;
    let mut words = listed.lines().next()?.split_whitespace().skip(1);
    Some(format!("{} {}\n", words.next()?, words.next()?))
}
