//! The message of the day. sshd drops what pam_motd said, so its usual files are shown instead.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};

use gpuguard_core::paths_in;

/// Debian's sshd has pam_motd write this one at each login, and show it first.
const DYNAMIC: &str = "/run/motd.dynamic";
/// Of two files with one name, the one in the earlier place counts.
const PLACES: [&str; 3] = ["/etc", "/run", "/usr/lib"];

pub fn show(home: &Path) {
    if home.join(".hushlogin").exists() {
        return;
    }
    let places = PLACES.map(Path::new);
    let main = places.iter().map(|place| place.join("motd")).find(|path| path.exists());
    let further = places.iter().rev().flat_map(|place| paths_in(place.join("motd.d")));
    let further =
        BTreeMap::from_iter(further.map(|path| (path.file_name().map(OsStr::to_owned), path)));
    let files = [PathBuf::from(DYNAMIC)].into_iter().chain(main).chain(further.into_values());
    for text in files.filter_map(|path| std::fs::read(path).ok()).filter(|text| !text.is_empty()) {
        let _ = std::io::stdout()
            .write_all(&[text.strip_suffix(b"\n").unwrap_or(&text), b"\n"].concat());
    }
}
