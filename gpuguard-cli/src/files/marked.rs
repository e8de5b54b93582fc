//! Edits that can be taken out again exactly, whatever else has changed in the file since.

const BEGIN: &str =
    "# BEGIN gpuguard: `gpuguard setup` rewrites these lines, and --undo removes them";
const END: &str = "# END gpuguard";
const DISPLACED: &str = "#displaced: ";

/// `lines` between our marks.
pub fn block(lines: &str) -> String {
    format!("{BEGIN}\n{lines}{END}\n")
}

/// The same for XML, where a mark stands in a comment, which cannot hold two hyphens.
pub fn xml_block(lines: &str) -> String {
    format!("<!--\n{}\n-->\n{lines}<!--\n{END}\n-->\n", BEGIN.replace("--", ""))
}

/// A block in the place of the lines `old`, which it keeps as comments.
pub fn in_place_of(old: &str, lines: &str) -> String {
    let kept: String =
        old.split_terminator('\n').map(|line| format!("{DISPLACED}{line}\n")).collect();
    block(&(kept + lines))
}

pub fn append(text: &str, lines: &str) -> String {
    let gap = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    format!("{text}{gap}{}", block(lines))
}

/// A first line such as `#%PAM-1.0` stays first.
pub fn prepend(text: &str, lines: &str) -> String {
    let header = text
        .split_inclusive('\n')
        .next()
        .filter(|line| line.starts_with("#%") && line.ends_with('\n'));
    let (header, rest) = text.split_at(header.map_or(0, str::len));
    format!("{header}{}{rest}", block(lines))
}

/// The text without our blocks, and with the lines that they displaced. Gives `None` where a block
/// has lost a mark, since nobody could then tell whose lines are whose.
pub fn without_blocks(text: &str) -> Option<String> {
    let (mut plain, mut inside) = (String::new(), false);
    for line in text.split_inclusive('\n') {
        let (begins, ends) =
            (line.trim_start().starts_with("# BEGIN gpuguard"), line.trim() == END);
        match (inside, begins, ends) {
            (false, true, _) | (true, _, true) => inside = !inside,
            (true, true, _) | (false, _, true) => return None,
            (true, ..) => plain.extend(line.strip_prefix(DISPLACED)),
            (false, ..) => plain.push_str(line),
        }
    }
    (!inside).then_some(plain)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_block_with_one_mark_is_not_guessed_at() {
        assert_eq!(without_blocks(&format!("{BEGIN}\ntheirs\n")), None);
        assert_eq!(without_blocks(&format!("ours\n{END}\n")), None);
    }

    #[test]
    fn xml_is_still_xml_without_its_block() {
        assert_eq!(without_blocks(&xml_block("<ours/>\n")).unwrap(), "<!--\n-->\n");
    }

    proptest! {
        #[test]
        fn every_edit_comes_out_again(text in "(#%PAM\n)?([ -~]{0,12}\r?\n){0,5}", ours in "([a-z ]{0,9}\n){0,3}") {
            let edits = [append(&prepend(&text, &ours), &ours), in_place_of(&text, &ours)];
            prop_assert_eq!(edits.map(|edited| without_blocks(&edited)), [Some(text.clone()), Some(text)]);
        }
    }
}
