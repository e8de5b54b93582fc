use std::os::unix::fs::symlink;
use std::process::Command;

use super::*;

#[test]
fn paths_expand_as_in_sshd() {
    let mut home = Home::new().with("alice-1000%", "command=\"a\" <rsa>").with("none", "<rsa>");
    home.key_files = ["none", "missing", "none/below", "%u-%U%%"].map(String::from).into();
    assert_eq!(home.login("rsa").unwrap(), forced("a"));
    for template in ["%x", "keys%", "keys.d/*"] {
        home.key_files = vec![template.into()];
        assert_refused(home.login("rsa"), "spell it out");
    }
}

#[test]
fn an_unreadable_file_is_not_skipped() {
    let home = keys("<rsa>");
    // A loop, because permissions would not stop a test run by root.
    symlink("keys2", home.dir.path().join("keys2")).unwrap();
    assert_refused(home.login("rsa"), "keys2 to check");
}

#[test]
fn a_fifo_is_refused_without_blocking() {
    let home = keys("<rsa>");
    assert!(Command::new("mkfifo").arg(home.dir.path().join("keys2")).status().unwrap().success());
    assert_refused(home.login("rsa"), "not a regular file");
}

#[test]
fn the_size_limit_is_exact() {
    let home = keys("<rsa>\n");
    let file = fs::File::options().write(true).open(home.dir.path().join("keys")).unwrap();
    file.set_len(4 << 20).unwrap();
    assert_eq!(home.login("rsa").unwrap(), None);
    file.set_len((4 << 20) + 1).unwrap();
    assert_refused(home.login("rsa"), "4 MiB");
}
