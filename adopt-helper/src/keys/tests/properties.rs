use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;

/// Any bytes that a line can hold. A final backslash would escape the closing quote.
fn command() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![select(&b" \t\"\\,=#\r"[..]), 1..=255u8], 0..24)
        .prop_filter("fits in quotes", |c| !c.contains(&b'\n') && !c.ends_with(b"\\"))
}

fn options_with(command: &[u8], name: &str, before: &str, after: &str) -> Vec<u8> {
    let escaped = command.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\\\""[..]);
    [before.as_bytes(), name.as_bytes(), b"=\"", &escaped, b"\"", after.as_bytes()].concat()
}

const COMMAND: &str = "[cC][oO][mM][mM][aA][nN][dD]";
const BEFORE: &str = "(restrict,|NO-PTY,|no-X11-forwarding,|from=\"a, b\",|,){0,3}";
const AFTER: &str = "(,pty|,Environment=\"A=b c\"|,){0,2}";

proptest! {
        #[test]
    fn options_round_trip(
        command in command(), name in COMMAND, before in BEFORE, after in AFTER,
    ) {
        let line = [&options_with(&command, &name, &before, &after)[..], b" \trest"].concat();
        let (options, rest) = options::parse(&line).unwrap();
        prop_assert_eq!((options.command, rest), (Some(command), &b"rest"[..]));
    }

    #[test]
    fn a_restricted_line_keeps_its_command_however_typed(
        command in command(), name in COMMAND, before in BEFORE, after in AFTER,
        label in select(&KEY_TYPES[..]),
        head in "(\n|\r\n| # x\n|junk\n){0,3}[ \t]{0,2}",
        gap in "[ \t]{1,3}",
        comment in select(vec![&b""[..], b" ", b"\tme@host", b" a \"b", b" \xff\xfe"]),
        end in "(\r?\n){0,2}",
    ) {
        let options = options_with(&command, &name, &before, &after);
        let key = format!(" {}", key(label)).replace(' ', &gap);
        let content = [head.as_bytes(), &options, key.as_bytes(), comment, end.as_bytes()].concat();
        let home = Home::new();
        fs::write(home.dir.path().join("keys"), content).unwrap();
        prop_assert_eq!(home.login(label).unwrap(), Some(OsString::from_vec(command)));
        prop_assert!(home.with("keys2", &key).login(label).is_err());
    }

    #[test]
    fn a_typo_in_the_options_never_lifts_the_restriction(
        at: Index, removed in 0..2usize, typo in "[ \t\"\\\\,=a-z\r]?",
    ) {
        let mut options = String::from("restrict,command=\"rrsync -ro /data\",from=\"a\" ");
        let at = at.index(options.len());
        options.replace_range(at..at + removed, &typo);
        let home = keys(&format!("{options}<ed25519>\n<ed25519>"));
        prop_assert!(home.login("ed25519").is_err());
    }

    #[test]
    fn a_restricted_principal_never_yields_none(
        command in command(), name in COMMAND, before in BEFORE, after in AFTER,
        gap in "[ \t]{1,3}", end in "[ \t]?(#x)?\r?\n?",
    ) {
        let options = options_with(&command, &name, &before, &after);
        let home = Home::new().with("cas", "<ca>").with("principals", "");
        let content = [&options, gap.as_bytes(), b"ops", end.as_bytes()].concat();
        fs::write(home.dir.path().join("principals"), content).unwrap();
        match home.login("ops-cert") {
            Ok(found) => prop_assert_eq!(found, Some(OsString::from_vec(command))),
            Err(_) => {
                prop_assert!(command.contains(&b'#') || !gap.contains(' ') || end.contains('\r'));
            }
        }
    }

    #[test]
    fn cut_auth_info_is_refused(label in select(&KEY_TYPES[..]), cert in "(-cert)?", at: Index) {
        let line = format!("publickey {}", key(&format!("{label}{cert}")));
        prop_assert!(auth_info::parse([&line, "\n"].concat().as_bytes()).is_ok());
        let cut = &line[..at.index(line.len())];
        prop_assert!(auth_info::parse(cut.as_bytes()).is_err());
        if cut.starts_with("publickey") {
            let terminated = [cut, "\n"].concat();
            prop_assert!(auth_info::parse(terminated.as_bytes()).is_err());
        }
    }

    #[test]
    fn a_name_is_never_expanded_again(name in "[a-z%*]{1,8}", literal in "[a-zé%.]{0,8}") {
        let login = account(&name, 7, Path::new("/h"));
        let path = crate::keys::files::expand(&(literal.replace('%', "%%") + "%u%U"), &login);
        prop_assert_eq!(path, Some(["/h/", &literal, &name, "7"].concat().into()));
    }

    #[test]
    fn no_input_panics(
        label in select(&KEY_TYPES[..]),
        start in "(publickey |command=\"|a\t)?",
        cert in "(-cert)?",
        edits in vec((any::<Index>(), any::<u8>()), 0..4),
        noise in vec(any::<u8>(), 0..64),
    ) {
        let mut data = [&start, key(&[label, &cert].concat()), "\n"].concat().into_bytes();
        for (at, byte) in edits {
            *at.get_mut(&mut data) = byte;
        }
        fuzz(&data);
        fuzz(&noise);
    }
}
