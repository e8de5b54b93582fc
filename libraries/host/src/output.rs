//! What a command prints. Whatever may hold a user's text is made printable.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use gpuguard_core::{Context, Result, printable};

static IS_KEPT_FOR_JSON: AtomicBool = AtomicBool::new(false);

/// A reader that has gone away, as after `| head`, is no error.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

/// One line, whatever `text` holds.
pub fn say(text: &str) {
    match IS_KEPT_FOR_JSON.load(Ordering::Relaxed) {
        true => drop(writeln!(std::io::stderr(), "{}", printable(text))),
        false => print(&(printable(text) + "\n")),
    }
}

/// From now on, what is said goes to standard error.
pub fn keep_for_json() {
    IS_KEPT_FOR_JSON.store(true, Ordering::Relaxed);
}

pub fn warn(text: &str) {
    let _ = writeln!(std::io::stderr(), "gpuguard: {}", printable(text));
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value).cannot("encode the report")? + "\n"));
    Ok(())
}

/// Lines up the columns of `rows` under `heading`.
pub fn print_table<const COLUMNS: usize>(
    heading: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) {
    let rows = rows.map(|row| row.map(|cell| printable(&cell)));
    let rows = Vec::from_iter([heading.map(str::to_owned)].into_iter().chain(rows));
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    for row in &rows {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        print(&format!("{}\n", cells.trim_end()));
    }
}
