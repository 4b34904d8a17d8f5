//! From the bytes that an editor saved to text that a YAML parser takes.

use std::borrow::Cow;

use super::error::Fault;

pub(super) struct Text {
    /// With `\n` at the end of each line.
    pub text: String,
    /// Bytes in an unknown encoding were replaced. That is harmless in a comment, and nowhere else.
    pub lossy: bool,
}

pub(super) fn decode(bytes: &[u8]) -> Result<Text, Fault> {
    let (text, lossy) = match bytes {
        [0xFF, 0xFE, ..] | [1..=0x7F, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=0x7F, ..] => utf16(bytes, u16::from_be_bytes),
        _ => match String::from_utf8_lossy(bytes) {
            Cow::Borrowed(text) => (text.to_owned(), false),
            Cow::Owned(text) => (text, true),
        },
    };
    if text.contains('\0') {
        return Err(Fault::new("this is not a text file", "save it as UTF-8, or name the right file with -f"));
    }
    // Files joined with `cat` have a byte order mark in the middle, and DOS ends one with Ctrl-Z.
    let text = text.trim_end_matches('\x1a').replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    let lines = text.lines().map(|line| plain_indent(line.trim_start_matches('\u{feff}')) + "\n");
    Ok(Text { text: lines.collect(), lossy })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> (String, bool) {
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16(&units).map_or_else(|_| (String::from_utf16_lossy(&units), true), |text| (text, false))
}

/// Text copied from a web page has no-break spaces where YAML needs plain ones.
fn plain_indent(line: &str) -> String {
    let (indent, rest) = split_indent(line);
    indent.replace('\u{a0}', " ") + &rest.replace(":\u{a0}", ": ").replace("\u{a0}#", " #")
}

/// A list item's dash counts as indentation, since the item's fields line up after it.
fn split_indent(line: &str) -> (&str, &str) {
    line.split_at(line.find(|character| !matches!(character, ' ' | '\t' | '\u{a0}' | '-')).unwrap_or(line.len()))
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
