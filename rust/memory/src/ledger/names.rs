//! The names of engines, pools and devices, made safe to print. They never become part of a path.

use super::error::Error;

/// The longest name. Three of them must fit in a record.
const MAX_BYTES: usize = 240;

/// Escapes control codes, and the marks that reorder or break a line.
pub fn printable(name: &str) -> String {
    let spell = |c: char| {
        let moves_text = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || moves_text {
            c.escape_default().to_string()
        } else {
            c.to_string()
        }
    };
    name.chars().map(spell).collect()
}

/// Returns the printable name, unless it is empty or too long.
pub fn checked(what: &str, name: &str) -> Result<String, Error> {
    let name = printable(name);
    if name.is_empty() || name.len() > MAX_BYTES {
        let length = name.len();
        let message = format!("the {what}'s name must have 1 to {MAX_BYTES} bytes, not {length}");
        return Err(Error::InvalidArgument(message));
    }
    Ok(name)
}

/// Keeps the end of a long name. An engine may be named after a path, whose end says the most.
pub fn shortened(name: &str) -> String {
    let name = printable(name);
    let start = (name.len().saturating_sub(MAX_BYTES)..).find(|&at| name.is_char_boundary(at));
    name[start.unwrap_or(0)..].to_owned()
}

/// Returns the first of `name`, `name-2`, `name-3` and so on that is not taken.
pub fn first_free(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut candidate = name.to_owned();
    let mut number = 1;
    while is_taken(&candidate) {
        number += 1;
        candidate = format!("{name}-{number}");
    }
    candidate
}

/// Returns whether `numbered` is `name` with a suffix from [`first_free`].
pub fn is_numbered_after(numbered: &str, name: &str) -> bool {
    let number = numbered
        .strip_prefix(name)
        .and_then(|it| it.strip_prefix('-'));
    number.is_some_and(|it| it.parse::<u32>().is_ok())
}
