//! All that the module does as root. pam-bindings turns a panic into a refusal.

use std::ffi::{CStr, CString, c_char, c_int};

use gpuguard_core::gpu::variables::MASKS;
use gpuguard_login::{ADMITTED, Connection};
use gpuguard_root::error::{Context, Result};
use gpuguard_root::serve::{pam_line_applies, serve};
use gpuguard_root::sys::{User, journal, syslog};
use gpuguard_root::{fail, outside, root_owned};
use pam::constants::PamResultCode::{self, *};
use pam::constants::{PAM_ERROR_MSG, PAM_TEXT_INFO, PamFlag, PamMessageStyle};
use pam::items::Service;
use pam::module::{PamHandle, PamHooks};

use crate::verdict::{Answer, Call, Verdict};
use crate::{DIALECTS, as_user};

#[link(name = "pam")]
unsafe extern "C" {
    fn pam_putenv(pam: *mut PamHandle, entry: *const c_char) -> c_int;
    fn pam_getenv(pam: *mut PamHandle, name: *const c_char) -> *const c_char;
    fn pam_modutil_getpwnam(pam: *mut PamHandle, name: *const c_char) -> *const libc::passwd;
}

struct Module;

pam::pam_hooks!(Module);

impl PamHooks for Module {
    fn acct_mgmt(pam: &mut PamHandle, arguments: Vec<&CStr>, _: PamFlag) -> PamResultCode {
        run(pam, &arguments, false).unwrap_or(PAM_PERM_DENIED)
    }

    fn sm_open_session(pam: &mut PamHandle, arguments: Vec<&CStr>, _: PamFlag) -> PamResultCode {
        run(pam, &arguments, true).unwrap_or(PAM_SESSION_ERR)
    }

    fn sm_close_session(_: &mut PamHandle, _: Vec<&CStr>, _: PamFlag) -> PamResultCode {
        PAM_SUCCESS
    }
}

/// Gives `None` for a refusal.
fn run(pam: &mut PamHandle, arguments: &[&CStr], is_session: bool) -> Option<PamResultCode> {
    let call = Call {
        user: pam.get_user(None).unwrap_or_default(),
        arguments: arguments.iter().map(|word| word.to_string_lossy().into()).collect(),
        is_session,
        connection: variable(pam, Connection::VARIABLE),
        admitted: variable(pam, ADMITTED),
    };
    let answer = decide(pam, &call).unwrap_or_else(|error| {
        // The child words every other refusal. These are the ones that it never saw.
        let source = call.connection.as_deref().and_then(|ends| ends.split(' ').next());
        let (source, user) = (source.unwrap_or("local").escape_debug(), &call.user);
        let (reason, cause) = (format!("{error}, so tell the administrator."), error.0);
        let fields = format!("user={user:?} source={source} reason={reason:?} cause={cause:?}");
        syslog(libc::LOG_ERR, &format!("pam_gpuguard: outcome=refused {fields}"));
        say(pam, PAM_ERROR_MSG, &format!("gpuguard: {reason}"));
        Answer::Refuse
    });
    match answer {
        Answer::Admit => Some(PAM_SUCCESS),
        Answer::Ignore => Some(PAM_IGNORE),
        Answer::Refuse => None,
    }
}

fn decide(pam: &mut PamHandle, call: &Call) -> Result<Answer> {
    let name = CString::new(&*call.user).unwrap_or_default();
    // SAFETY: the handle is live, and the entry is null or lasts as long as the handle.
    let entry = unsafe { pam_modutil_getpwnam(pam, name.as_ptr()).as_ref() };
    let Some(entry) = entry else { fail!("no account is called {:?}", call.user) };
    let user = User { uid: entry.pw_uid, gid: entry.pw_gid, owns_groups: false };
    // Before anything that can be misconfigured, so that root is never locked out.
    if user.uid == root_owned::ROOT {
        return Ok(exempt(call));
    }
    let service = pam.get_item::<Service<'_>>().ok().flatten().map(|name| name.0.to_string_lossy());
    if !pam_line_applies(&call.arguments, &service.unwrap_or_default()) {
        return Ok(Answer::Ignore);
    }

    let settings = root_owned::settings();
    let served = serve(user, |root| as_user::decide(root, call, settings))?;
    let verdict: Verdict = serde_json::from_str(&served.report).cannot("read the verdict")?;
    let is_refused = verdict.answer == Answer::Refuse || served.confined == Some(false);
    if !is_refused {
        verdict.variables.iter().try_for_each(|entry| put_variable(pam, entry))?;
    }
    for line in &verdict.messages {
        say(pam, if is_refused { PAM_ERROR_MSG } else { PAM_TEXT_INFO }, line);
    }
    for (priority, line) in &verdict.log {
        syslog(*priority, &format!("pam_gpuguard: {line}"));
        let _ = journal(&format!("GPUGUARD_EVENT=pam\nGPUGUARD_LINE={}", line.replace('\n', " ")));
    }
    match is_refused {
        true => Ok(Answer::Refuse),
        false => Ok(if served.exempt { exempt(call) } else { verdict.answer }),
    }
}

fn exempt(call: &Call) -> Answer {
    if call.is_session
        && let Err(error) = outside::release(std::process::id())
    {
        syslog(libc::LOG_ERR, &format!("pam_gpuguard: {error}"));
    }
    if call.is_session { Answer::Admit } else { Answer::Ignore }
}

fn variable(pam: &mut PamHandle, name: &str) -> Option<String> {
    let name = CString::new(name).ok()?;
    // SAFETY: the handle is live, and the value is null or a C string, which is copied at once.
    unsafe {
        let value = pam_getenv(pam, name.as_ptr());
        (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into_owned())
    }
}

/// Sets `NAME=VALUE`, or removes `NAME`. Later modules run as root with these variables, so the
/// child may name only ours.
fn put_variable(pam: &mut PamHandle, entry: &str) -> Result<()> {
    let name = entry.split('=').next().unwrap_or_default();
    let is_jobs = DIALECTS.iter().any(|it| [it.job_variable, it.gpus_variable].contains(&name));
    if !is_jobs && ![ADMITTED, "DISPLAY", "XAUTHORITY"].contains(&name) && !MASKS.contains(&name) {
        fail!("{name:?} is not a variable of gpuguard's");
    }
    if name == entry && variable(pam, name).is_none() {
        return Ok(());
    }
    // SAFETY: the handle is live, and libpam copies the C string.
    match CString::new(entry).map(|entry| unsafe { pam_putenv(pam, entry.as_ptr()) }) {
        Ok(0) => Ok(()),
        _ => fail!("PAM did not take a variable"),
    }
}

fn say(pam: &PamHandle, style: PamMessageStyle, line: &str) {
    if let Ok(Some(conversation)) = pam.get_item::<pam::conv::Conv<'_>>() {
        let _ = conversation.send(style, line);
    }
}
