use ssh_key::encoding::base64::{Base64, Encoding};

use super::*;

#[test]
fn every_key_type_keeps_its_own_command() {
    let home = keys(&KEY_TYPES.map(|k| format!("command=\"{k}\" <{k}>\n")).concat());
    for label in KEY_TYPES {
        assert_eq!(home.login(label).unwrap(), forced(label));
        assert_eq!(keys(&format!("<{label}>")).login(label).unwrap(), None);
    }
}

#[test]
fn damaged_auth_info_is_refused() {
    let home = keys("<rsa>");
    for info in ["", "\n", "password", "password\npubl", "password\n\n", "\0\0\n", " publickey\n"] {
        assert_refused(home.login_with(info), "empty or incomplete");
    }
    for info in ["publickey\n", "publickey ssh-rsa AAAA\n", "publickey/x y\n"] {
        assert_refused(home.login_with(info), "cannot decode");
    }
}

#[test]
fn other_methods_carry_no_restriction() {
    let info = format!(
        "password\nkeyboard-interactive/pam\ngssapi-with-mic a@B\nhostbased {} client user\n",
        key("rsa")
    );
    assert_eq!(keys("command=\"x\" <rsa>").login_with(info).unwrap(), None);
}

#[test]
fn several_keys_merge() {
    let home = keys("command=\"a\" <rsa>\ncommand=\"a\" <p256>\ncommand=\"b\" <p384>\n<p521>");
    let both = |a, b| home.login_with(format!("publickey {}\npublickey {} x\n", key(a), key(b)));
    for (a, b) in [("rsa", "p256"), ("rsa", "p521"), ("p521", "rsa")] {
        assert_eq!(both(a, b).unwrap(), forced("a"));
    }
    assert_refused(both("rsa", "p384"), "force different commands");
    assert_refused(both("rsa", "ca"), "cannot read where");
}

#[test]
fn lines_that_do_not_admit_the_key_leave_it_unknown() {
    for content in [
        "",
        " # <rsa>",
        "cert-authority <rsa>",
        "principals=\"alice\" <rsa>",
        "<p256> <rsa>",
        "command=\"echo <rsa> \" <p256>",
        "<rsa-cert>",
        "\0<rsa>",
    ] {
        assert_refused(keys(content).login("rsa"), "`authorized_keys_files`");
    }
}

#[test]
fn quoting_follows_sshd() {
    for (options, command) in [
        (r#"command="""#, ""),
        (r#"command="a \"b\", #c""#, r#"a "b", #c"#),
        (r#"command="a\\b\n""#, r"a\\b\n"),
        (r#"command="a\\"b""#, r#"a\"b"#),
        (r#",No-Pty,,COMMAND="a","#, "a"),
        (r#"environment="A=,command=\"b\"",command="a""#, "a"),
    ] {
        assert_eq!(keys(&format!("{options} <rsa>")).login("rsa").unwrap(), forced(command));
    }
}

#[test]
fn twins_must_agree() {
    let same = keys("command=\"a\" <rsa>\nfrom=\"x\",command=\"a\" <rsa>");
    assert_eq!(same.login("rsa").unwrap(), forced("a"));
    for twin in ["\n<rsa>", "\ncommand=\"b\" <rsa>"] {
        let home = keys("command=\"a\" <rsa>").with("keys2", twin);
        assert_refused(home.login("rsa"), "/keys line 1 and ");
        assert_refused(home.login("rsa"), "/keys2 line 2 both");
    }
}

#[test]
fn an_unparsable_line_never_yields_to_its_twin() {
    for start in [
        "command=a ",
        "command=\"a ",
        "command=\"a\"",
        "command=\"a\\\" ",
        "command=\"a\",command=\"a\" ",
        "future-option,command=\"a\" ",
        "restrict, command=\"a\" ",
        "\u{feff}command=\"a\" ",
    ] {
        let home = keys(&format!("<rsa>\n{start}<rsa>\n<p256>"));
        assert_refused(home.login("rsa"), "line 2 applies to your key");
        assert_eq!(home.login("p256").unwrap(), None);
    }
}

#[test]
fn another_spelling_of_a_key_is_not_overlooked() {
    let twin = |label: &str, name: &str, blob: &[u8]| {
        let mut buffer = [0; 1024];
        let blob = Base64::encode(blob, &mut buffer).unwrap();
        keys(&format!("<{label}>\ncommand=\"a\" {name} {blob}")).login(label)
    };
    let blob = |label| {
        let mut buffer = [0; 1024];
        Base64::decode(key(label).split_once(' ').unwrap().1, &mut buffer).unwrap().to_vec()
    };
    let rsa = blob("rsa");
    let webauthn = "webauthn-sk-ecdsa-sha2-nistp256@openssh.com";
    assert_refused(twin("sk-p256", webauthn, &blob("sk-p256")), "disagree");
    assert_refused(twin("rsa", "rsa-sha2-512", &rsa), "disagree");
    let short_name = [b"\0\0\0\x03RSA", &rsa[11..]].concat();
    assert_refused(twin("rsa", "ssh-rsa", &short_name), "line 2");
    let padded_exponent = [&rsa[..11], b"\0\0\0\x05\0\0", &rsa[15..]].concat();
    assert_refused(twin("rsa", "ssh-rsa", &padded_exponent), "line 2");
}
