//! The entry points that libpam calls. pam-bindings turns a panic into a refusal.

use std::ffi::CStr;

use pam::constants::{PamFlag, PamResultCode};
use pam::module::{PamHandle, PamHooks};

use crate::Phase;
use crate::handle::Handle;

struct Module;

pam::pam_hooks!(Module);

impl PamHooks for Module {
    fn acct_mgmt(pam: &mut PamHandle, arguments: Vec<&CStr>, _: PamFlag) -> PamResultCode {
        crate::run(Handle(pam), &owned(&arguments), Phase::Account)
    }

    fn sm_open_session(pam: &mut PamHandle, arguments: Vec<&CStr>, _: PamFlag) -> PamResultCode {
        crate::run(Handle(pam), &owned(&arguments), Phase::Session)
    }

    fn sm_close_session(_: &mut PamHandle, _: Vec<&CStr>, _: PamFlag) -> PamResultCode {
        PamResultCode::PAM_SUCCESS
    }
}

fn owned(arguments: &[&CStr]) -> Vec<String> {
    arguments.iter().map(|argument| argument.to_string_lossy().into_owned()).collect()
}
