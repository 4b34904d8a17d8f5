//! From the bytes that an editor saved to text.

use std::borrow::Cow;

use serde_saphyr::granit_parser::{Parser, ScalarStyle};

const NO_BREAK: char = '\u{a0}';

pub struct Decoded {
    /// With `\n` at the ends of lines.
    pub text: String,
    /// The first line with bytes of another encoding, each of which became U+FFFD.
    pub bad_line: Option<usize>,
}

/// Reads UTF-8, or UTF-16 with a byte order mark.
pub fn decode(bytes: &[u8]) -> Decoded {
    let (text, _, is_bad) = encoding_rs::UTF_8.decode(bytes);
    // DOS ends a file with Ctrl-Z, and files joined with `cat` have a byte order mark in the middle.
    let text = text.trim_end_matches('\x1a').replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    let text = text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
    let bad_line =
        text.lines().position(|line| is_bad && line.contains(char::REPLACEMENT_CHARACTER)).map(|index| index + 1);
    Decoded { text, bad_line }
}

/// YAML from a web page has no-break spaces where it needs plain ones. Those within a value are the user's text, and stay.
pub fn with_plain_spaces(yaml: &str) -> Cow<'_, str> {
    if !yaml.contains(NO_BREAK) {
        return yaml.into();
    }
    let written: Vec<char> = yaml.chars().collect();
    // A space there would make a comment of the rest of a word.
    let is_in_word = |at: usize| matches!(written.get(at.saturating_sub(1)..at + 3), Some([before, _, '#', after]) if !before.is_whitespace() && !after.is_whitespace());
    let plain = |(at, letter): (usize, &char)| if *letter == NO_BREAK && !is_in_word(at) { ' ' } else { *letter };
    let mut letters: Vec<char> = written.iter().enumerate().map(plain).collect();
    let spaced: String = letters.iter().collect();
    for event in Parser::new_from_str(&spaced) {
        let Ok((event, span)) = event else {
            return if Parser::new_from_str(yaml).all(|event| event.is_ok()) {
                yaml.into()
            } else {
                String::from_iter(letters).into()
            };
        };
        let Some((_, style)) = event.scalar() else { continue };
        let is_block = matches!(style, ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. });
        let (mut column, mut is_indent) = (span.start.col(), false);
        for at in span.start.index()..span.end.index().min(written.len()) {
            is_indent &= letters[at] == ' ' && !(is_block && column >= span.start.col());
            if !is_indent {
                letters[at] = written[at];
            }
            (column, is_indent) = if written[at] == '\n' { (0, true) } else { (column + 1, is_indent) };
        }
    }
    String::from_iter(letters).into()
}

/// "5 s", "3 minutes", "29 days".
pub fn span(seconds: i64) -> String {
    let seconds = seconds.unsigned_abs() as usize;
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} minutes", seconds / 60),
        7200..172_800 => format!("{} hours", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_of_another_encoding_is_named() {
        assert_eq!(decode(b"a: 1\r\nb: caf\xe9\r\n").bad_line, Some(2));
        assert_eq!(decode("a: \u{fffd}\n".as_bytes()).bad_line, None);
    }

    #[test]
    fn no_break_spaces_stay_in_values_and_nowhere_else() {
        // Each `_` is a no-break space.
        let cases = [
            ("é:\n__b:_1_# c\n__d:_[x,_y]\n", "é:\n  b: 1 # c\n  d: [x, y]\n"),
            ("a:_\"Note:_x_# y\"\nb: '_'\n", "a: \"Note:_x_# y\"\nb: '_'\n"),
            ("a:_10_km\nb: pass_#1\n", "a: 10_km\nb: pass_#1\n"),
            ("a: Note:_x\n", "a: Note:_x\n"),
            ("a:_|\n__Note:_x\n  _y\nb:_1\n", "a: |\n  Note:_x\n  _y\nb: 1\n"),
            ("x:\n__a:_|\n____t\n__b:_1\n", "x:\n  a: |\n    t\n  b: 1\n"),
        ];
        for (written, read) in cases {
            assert_eq!(with_plain_spaces(&written.replace('_', "\u{a0}")).replace(NO_BREAK, "_"), read);
        }
    }
}
