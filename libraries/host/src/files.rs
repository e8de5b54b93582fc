//! Other programs' configuration, as it is on disk or as it would be, with its includes followed.

use std::path::{Path, PathBuf};

use gpuguard_core::{Context, Result, fail, if_present, text};

const MAX_INCLUDE_DEPTH: usize = 16;

pub trait Files {
    /// `None` where there is no such file.
    fn bytes(&self, file: &Path) -> Result<Option<Vec<u8>>>;
    fn exists(&self, path: &Path) -> bool;
    /// The files that a pattern with wildcards stands for, in order. An included directory is empty
    /// to sshd and to the schedulers, so none is among them.
    fn matching(&self, pattern: &Path) -> Vec<PathBuf>;
    /// Where the links in `file` lead, even if the file is yet to be made.
    fn resolved(&self, file: &Path) -> PathBuf;

    /// For a file that is only looked at, where a comment in another encoding does no harm.
    fn text(&self, file: &Path) -> Result<Option<String>> {
        Ok(self.bytes(file)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// For a file that may be written back.
    fn exact_text(&self, file: &Path) -> Result<Option<String>> {
        self.bytes(file)?.map(text::exact).transpose().cannot_at("read", file)
    }
}

pub struct Disk;

impl Files for Disk {
    fn bytes(&self, file: &Path) -> Result<Option<Vec<u8>>> {
        if_present(std::fs::read(file)).cannot_at("read", file)
    }

    fn exists(&self, path: &Path) -> bool {
        path.exists()
    }

    fn matching(&self, pattern: &Path) -> Vec<PathBuf> {
        let paths = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
        paths.filter(|path| !path.is_dir()).collect()
    }

    fn resolved(&self, file: &Path) -> PathBuf {
        let in_real_directory =
            || Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?));
        file.canonicalize().ok().or_else(in_real_directory).unwrap_or(file.to_owned())
    }
}

/// The files of `.0`, but with the text that `.1` gives each.
pub struct Edited<'a, F>(pub &'a dyn Files, pub F);

impl<F: Fn(&Path) -> Result<Option<String>>> Files for Edited<'_, F> {
    fn bytes(&self, file: &Path) -> Result<Option<Vec<u8>>> {
        Ok(self.1(file)?.map(String::into_bytes))
    }

    fn exists(&self, path: &Path) -> bool {
        self.1(path).map_or_else(|_| self.0.exists(path), |text| text.is_some())
    }

    fn matching(&self, pattern: &Path) -> Vec<PathBuf> {
        self.0.matching(pattern)
    }

    fn resolved(&self, file: &Path) -> PathBuf {
        self.0.resolved(file)
    }
}

pub fn matches(pattern: &Path, file: &Path) -> bool {
    glob::Pattern::new(&pattern.to_string_lossy()).is_ok_and(|pattern| pattern.matches_path(file))
}

/// What a parser finds in one file.
pub enum Part<T, C> {
    Own(T),
    /// Another file, and what its parser must know of the place that includes it.
    Include(PathBuf, C),
}

type Parser<'a, T, C> = &'a dyn Fn(&Path, &str, &C) -> Result<Vec<Part<T, C>>>;

/// All that `parse` finds in `file` and in those that it includes. An absent file is empty.
pub fn follow<T, C>(
    files: &dyn Files,
    file: &Path,
    place: C,
    parse: Parser<T, C>,
) -> Result<Vec<T>> {
    let (mut found, mut open) = (Vec::new(), vec![(Part::Include(file.to_owned(), place), 0)]);
    while let Some((part, depth)) = open.pop() {
        match part {
            Part::Own(item) => found.push(item),
            Part::Include(file, _) if depth > MAX_INCLUDE_DEPTH => {
                fail!("{} is included over {MAX_INCLUDE_DEPTH} levels deep", file.display())
            }
            Part::Include(file, place) => {
                let parts = parse(&file, &files.text(&file)?.unwrap_or_default(), &place)?;
                open.extend(parts.into_iter().rev().map(|part| (part, depth + 1)));
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn includes_are_read_in_place_and_a_loop_is_named() {
        let files = BTreeMap::from([("/a", "1 /b /absent 4"), ("/b", "2 3"), ("/loop", "/loop")]);
        let part = |word: &str| word.parse().map_or(Part::Include(word.into(), ()), Part::Own);
        let read = |file: &str| -> Result<Vec<u8>> {
            follow(&files, file.as_ref(), (), &|_, text, ()| {
                Ok(text.split_whitespace().map(part).collect())
            })
        };
        assert_eq!(read("/a").unwrap(), [1, 2, 3, 4]);
        assert_eq!(read("/loop").unwrap_err().0, "/loop is included over 16 levels deep");
    }
}
