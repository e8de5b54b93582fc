//! Slurm's compact lists: `0-2,5` for indices, and `/dev/nvidia[0-2,5]` for names.

use gpuguard_core::{Idx, IdxSet, Result, fail};

/// Slurm's own limit on one range.
const MAX_ITEMS: usize = 65_536;
const MAX_NAME_BYTES: usize = 255;

/// Every name, in the order written.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut in_brackets = false;
    let is_separator = |c: char| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        !in_brackets && (c == ',' || c.is_whitespace())
    };
    let mut names = Vec::new();
    for pattern in list.split(is_separator).filter(|pattern| !pattern.is_empty()) {
        names.extend(expand_pattern(pattern, MAX_ITEMS - names.len().min(MAX_ITEMS))?);
    }
    Ok(names)
}

fn expand_pattern(pattern: &str, room: usize) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((literal, after)) = rest.split_once('[') {
        let Some((ranges, after)) = after.split_once(']') else { fail!("{pattern:?} lacks a `]`") };
        let numbers = numbers(ranges)?;
        let longest = names.last().map_or(0, String::len) + literal.len() + after.len();
        if names.len() * numbers.len() > room || longest > MAX_NAME_BYTES {
            fail!("a list has over {MAX_ITEMS} names, or one of over {MAX_NAME_BYTES} bytes");
        }
        let numbers = Vec::from_iter(numbers.iter().map(|&(it, width)| format!("{it:0width$}")));
        let numbered = |name: String| numbers.iter().map(move |it| format!("{name}{literal}{it}"));
        names = names.into_iter().flat_map(numbered).collect();
        rest = after;
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

pub fn idx_set(ranges: &str) -> Result<IdxSet> {
    Ok(numbers(ranges)?.into_iter().map(|(number, _)| Idx(number)).collect())
}

/// Each number with the width that its range was padded to.
fn numbers(ranges: &str) -> Result<Vec<(u32, usize)>> {
    let mut numbers = Vec::new();
    for range in ranges.split_terminator(',') {
        let (first_text, last_text) = range.split_once('-').unwrap_or((range, range));
        let (Ok(first), Ok(last)) = (first_text.parse::<u32>(), last_text.parse::<u32>()) else {
            fail!("{range:?} is not a number or a range");
        };
        if last < first
            || first_text.len() > 10
            || numbers.len() + (last - first) as usize >= MAX_ITEMS
        {
            fail!("{range:?} runs backwards, or makes more than {MAX_ITEMS} numbers");
        }
        numbers.extend((first..=last).map(|number| (number, first_text.len())));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use gpuguard_core::comma_list;

    #[test]
    fn order_padding_and_several_brackets_are_kept() {
        assert_eq!(
            expand("/dev/nvidia[7,2-3],/dev/x").unwrap(),
            ["/dev/nvidia7", "/dev/nvidia2", "/dev/nvidia3", "/dev/x"]
        );
        assert_eq!(expand("r[1-2]n[09-10]").unwrap(), ["r1n09", "r1n10", "r2n09", "r2n10"]);
    }

    #[test]
    fn bad_or_huge_lists_are_refused() {
        for list in ["a[1", "a[2-1]", "a[x]", "a[0-4294967295]", "a[0-999]b[0-999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    proptest! {
        #[test]
        fn ranges_are_read_back(ranges in prop::collection::vec((0..300u32, 0..5u32), 1..6)) {
            let text = comma_list(ranges.iter().map(|&(first, more)| match more {
                0 => first.to_string(),
                _ => format!("{first}-{}", first + more),
            }));
            let all: Vec<u32> = ranges.iter().flat_map(|&(first, more)| first..=first + more).collect();
            let names: Vec<String> = all.iter().map(|number| format!("n{number}x")).collect();
            prop_assert_eq!(expand(&format!("n[{text}]x")).unwrap(), names);
            prop_assert_eq!(idx_set(&text).unwrap(), all.into_iter().map(Idx).collect::<IdxSet>());
        }
    }
}
