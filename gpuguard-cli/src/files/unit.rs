//! The command that a systemd service starts, from the text that `systemctl cat` prints.

use std::collections::BTreeMap;
use std::path::Path;

/// Its words, with its variables filled in. `read` gives the text of an `EnvironmentFile`.
pub fn command(unit: &str, read: &dyn Fn(&Path) -> Option<String>) -> Option<Vec<String>> {
    let unit = unit.replace("\\\n", " ").replace("%%", "%");
    let own = values(&unit, "Environment").into_iter().flat_map(words);
    let texts = values(&unit, "EnvironmentFile")
        .into_iter()
        .filter_map(|file| read(file.trim_start_matches('-').as_ref()));
    let from_files: Vec<String> = texts
        .flat_map(|text| text.lines().map(|line| words(line).join(" ")).collect::<Vec<_>>())
        .collect();
    let pair = |entry: String| {
        entry.split_once('=').map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()))
    };
    let variables: BTreeMap<String, String> = own.chain(from_files).filter_map(pair).collect();

    let replace =
        |word: String, (name, value): (_, &String)| word.replace(&format!("${{{name}}}"), value);
    let fill_in = |word: String| match word.strip_prefix('$').filter(|name| !name.starts_with('{'))
    {
        Some(name) => variables.get(name).map(|value| words(value)).unwrap_or_default(),
        None => vec![variables.iter().fold(word, replace)],
    };
    let start = values(&unit, "ExecStart").pop()?.trim_start_matches(['-', '+', '!', ':']);
    Some(words(start).into_iter().flat_map(fill_in).collect())
}

/// An empty value takes back those before it.
fn values<'a>(unit: &'a str, key: &str) -> Vec<&'a str> {
    let pairs = unit.lines().filter_map(|line| line.split_once('='));
    let all: Vec<&str> =
        pairs.filter(|(its, _)| its.trim() == key).map(|(_, value)| value.trim()).collect();
    all.rsplit(|value| value.is_empty()).next().unwrap_or_default().to_vec()
}

fn words(text: &str) -> Vec<String> {
    shell_words::split(text.trim()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drop_ins_variables_and_quotes_are_followed() {
        let unit = "[Service]\nEnvironment=A=-4 \"F=/own file\"\nEnvironmentFile=-/absent\nEnvironmentFile=/options\n\
            ExecStart=/usr/sbin/sshd -D\n# /a/drop-in.conf\nExecStart=\nExecStart=-/usr/sbin/sshd $A $NONE \\\n  \
            -o \"AuthorizedKeysCommand /x %%u\" -f ${F}\n#ExecStart=/bin/false\n";
        let read = |file: &Path| {
            (file == Path::new("/options")).then(|| "# it's\r\nA = \"-p 2\"\r\n".to_owned())
        };
        let expected =
            ["/usr/sbin/sshd", "-p", "2", "-o", "AuthorizedKeysCommand /x %u", "-f", "/own file"];
        assert_eq!(command(unit, &read).unwrap(), expected);
    }
}
