//! What the module needs from libpam.

use std::ffi::{CStr, CString, c_char, c_int};

use gpuguard_core::error::Error;
use gpuguard_core::login::Refusal;
use pam::constants::{PAM_ERROR_MSG, PAM_TEXT_INFO, PamMessageStyle};
use pam::conv::Conv;
use pam::items::Service;
use pam::module::PamHandle;

#[link(name = "pam")]
unsafe extern "C" {
    fn pam_putenv(pam: *mut PamHandle, entry: *const c_char) -> c_int;
    fn pam_getenv(pam: *mut PamHandle, name: *const c_char) -> *const c_char;
}

pub struct Handle<'a>(pub &'a mut PamHandle);

impl Handle<'_> {
    pub fn user(&mut self) -> Option<String> {
        self.0.get_user(None).ok()
    }

    pub fn service(&self) -> Option<String> {
        Some(self.0.get_item::<Service<'_>>().ok()??.0.to_string_lossy().into_owned())
    }

    pub fn get(&mut self, name: &str) -> Option<String> {
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is live, and the value is null or a C string, which is copied at once.
        unsafe {
            let value = pam_getenv(self.0, name.as_ptr());
            (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into_owned())
        }
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        // An entry with no `=` removes the variable.
        self.get(name).inspect(|_| drop(self.put(name)))
    }

    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Refusal> {
        self.put(&format!("{name}={value}"))
    }

    pub fn inform(&self, line: &str) {
        self.say(PAM_TEXT_INFO, line);
    }

    pub fn complain(&self, line: &str) {
        self.say(PAM_ERROR_MSG, line);
    }

    fn put(&mut self, entry: &str) -> Result<(), Refusal> {
        // SAFETY: the handle is live, and libpam copies the C string.
        match CString::new(entry).map(|entry| unsafe { pam_putenv(self.0, entry.as_ptr()) }) {
            Ok(0) => Ok(()),
            _ => Err(Refusal::Broken(Error("PAM did not take a variable".into()))),
        }
    }

    fn say(&self, style: PamMessageStyle, line: &str) {
        if let Ok(Some(conversation)) = self.0.get_item::<Conv<'_>>() {
            let _ = conversation.send(style, line);
        }
    }
}
