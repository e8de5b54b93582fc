use super::*;

fn trusted() -> Home {
    Home::new().with("cas", "# site\r\n\n<p384> old\n\t<ca>\r\n<rsa>\n<p256>\n<p521>")
}

#[test]
fn every_certificate_type_keeps_its_command() {
    for label in KEY_TYPES.map(|k| format!("{k}-cert")) {
        assert_eq!(trusted().login(&label).unwrap(), forced("backup"));
        assert_eq!(keys("Cert-Authority <ca>").login(&label).unwrap(), forced("backup"));
    }
    for label in ["by-rsa", "by-p256", "by-p521"] {
        assert_eq!(trusted().login(label).unwrap(), forced("backup"));
    }
    assert_eq!(trusted().login("free-cert").unwrap(), None);
}

#[test]
fn an_unlisted_authority_is_refused() {
    let home = keys("<ca>\n<ed25519>\ncert-authority <rsa>").with("cas", "<rsa>\n#<ca>");
    assert_refused(home.login("ed25519-cert"), "`trusted_user_ca_keys`");
}

#[test]
fn the_authority_line_merges_with_the_certificate() {
    let home = keys("cert-authority,command=\"other\" <ca>");
    assert_eq!(home.login("free-cert").unwrap(), forced("other"));
    assert_eq!(home.login("anyone-cert").unwrap(), forced("other"));
    assert_refused(home.login("rsa-cert"), "different command than your certificate");
    let home = keys("cert-authority,command=\"backup\" <ca>\ncert-authority <ca>");
    assert_eq!(home.login("rsa-cert").unwrap(), forced("backup"));
    assert_refused(home.login("free-cert"), "disagree");
}

#[test]
fn authority_lines_are_chosen_by_principal() {
    let home = keys(
        "cert-authority,principals=\"dev,ops\",command=\"a\" <ca>\n\
         cert-authority,principals=\"root\" <ca>\ncert-authority <ca>",
    );
    assert_eq!(home.login("ops-cert").unwrap(), forced("a"));
    assert_refused(home.login("free-cert"), "disagree");
}

#[test]
fn a_trusted_authority_does_not_hide_a_restricted_line() {
    let home = trusted().with("keys", "cert-authority,command=\"a\" <ca>");
    assert_refused(home.login("free-cert"), "disagree");
}

#[test]
fn principal_lines_merge_with_the_certificate() {
    let login = |content, label| trusted().with("principals", content).login(label);
    assert_eq!(login("ops # team\ncommand=\"a\" dev", "free-cert").unwrap(), None);
    assert_eq!(login("dev\n command=\"a b\" ops \n", "free-cert").unwrap(), forced("a b"));
    assert_eq!(login("ops", "rsa-cert").unwrap(), forced("backup"));
    assert_refused(login("command=\"a\" ops", "rsa-cert"), "different command");
    assert_refused(login("alice\ncommand=\"a\" ops", "free-cert"), "disagree");
    assert_refused(login("alice\ncommand=a ops", "free-cert"), "line 2 applies");
}

#[test]
fn a_principal_from_elsewhere_is_refused() {
    assert_refused(trusted().login("ops-cert"), "`authorized_principals_file`");
    // sshd matches none of these lines either.
    for content in ["dev", "ops\r\n", "command=\"a#b\" ops", "command=\"a b\"\tops"] {
        let home = trusted().with("principals", content);
        assert_refused(home.login("free-cert"), "`authorized_principals_file`");
    }
}

#[test]
fn none_means_no_principals_file() {
    let home = Home { principals_file: Some("None"), ..trusted() };
    assert_eq!(home.login("free-cert").unwrap(), None);
}
