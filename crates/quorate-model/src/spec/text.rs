//! From the bytes that an editor saved to text that a YAML parser takes.

use super::error::Fault;
use crate::base::text;
use crate::base::text::Decoded;

/// Each line of the text ends with `\n`.
pub(super) fn decode(bytes: &[u8]) -> Result<Decoded, Fault> {
    let Decoded { text, bad_line } = text::decode(bytes);
    if text.contains('\0') {
        return Err(Fault::new("this is not UTF-8 text", "save it as UTF-8, or name the right file with -f"));
    }
    Ok(Decoded { text: text::with_plain_spaces(&text).lines().flat_map(|line| [line, "\n"]).collect(), bad_line })
}

/// A list item's dash counts as indentation, since the item's fields line up after it.
fn split_indent(line: &str) -> (&str, &str) {
    line.split_at(line.find(|character| !matches!(character, ' ' | '\t' | '-')).unwrap_or(line.len()))
}

/// The first line that is indented with a tab.
pub(super) fn first_tab(text: &str) -> Option<usize> {
    text.lines().position(|line| split_indent(line).0.contains('\t')).map(|index| index + 1)
}

/// The text as an editor shows it whose tab stops are `width` apart.
pub(super) fn expand_tabs(text: &str, width: usize) -> String {
    let mut expanded = String::new();
    for (indent, rest) in text.lines().map(split_indent) {
        let start = expanded.len();
        for character in indent.chars() {
            match character {
                '\t' => expanded.extend(std::iter::repeat_n(' ', width - (expanded.len() - start) % width)),
                _ => expanded.push(character),
            }
        }
        expanded.extend([rest, "\n"]);
    }
    expanded
}
