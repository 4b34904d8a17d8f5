//! Python literals: an INI value that spells one takes its type, and anything else is text.

use crate::limits;
use crate::value::{Entry, Raw};

pub fn literal(text: &str) -> Option<Raw> {
    let mut cursor = Cursor(Some(text).filter(|text| text.len() <= limits::LITERAL_BYTES)?);
    let first = cursor.value(0)?;
    let value = if cursor.eat(',') { Raw::List(cursor.items(vec![first], None, 0)?) } else { first };
    cursor.at_end().then_some(value)
}

struct Cursor<'a>(&'a str);

impl Cursor<'_> {
    fn at_end(&self) -> bool {
        matches!(self.0.trim_start().chars().next(), None | Some('#'))
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.0.trim_start().strip_prefix(wanted).map(|rest| self.0 = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<Raw> {
        self.0 = self.0.trim_start();
        if depth > limits::NESTING {
            None
        } else if self.eat('[') {
            self.items(Vec::new(), Some(']'), depth).map(Raw::List)
        } else if self.eat('(') {
            self.parenthesised(depth)
        } else if self.eat('{') {
            self.entries(depth).map(Raw::Map)
        } else if self.0.starts_with(['"', '\'']) {
            self.strings().map(Raw::Text)
        } else {
            let end = self.0.find(|c: char| c.is_whitespace() || ",:]})#".contains(c)).unwrap_or(self.0.len());
            let (word, rest) = self.0.split_at(end);
            self.0 = rest;
            atom(word)
        }
    }

    fn parenthesised(&mut self, depth: usize) -> Option<Raw> {
        if self.eat(')') {
            return Some(Raw::List(Vec::new()));
        }
        let first = self.value(depth + 1)?;
        if self.eat(',') {
            self.items(vec![first], Some(')'), depth).map(Raw::List)
        } else {
            self.eat(')').then_some(first)
        }
    }

    fn items(&mut self, mut items: Vec<Raw>, close: Option<char>, depth: usize) -> Option<Vec<Raw>> {
        let closed = |cursor: &mut Self| close.map_or(cursor.at_end(), |close| cursor.eat(close));
        while !closed(self) {
            items.push(self.value(depth + 1)?);
            if !self.eat(',') {
                return closed(self).then_some(items);
            }
        }
        Some(items)
    }

    fn entries(&mut self, depth: usize) -> Option<Vec<Entry>> {
        let mut entries = Vec::new();
        while !self.eat('}') {
            let key = self.value(depth + 1)?.into_key()?;
            self.eat(':').then_some(())?;
            entries.push(Entry { key, line: 0, value: self.value(depth + 1)? });
            if !self.eat(',') {
                return self.eat('}').then_some(entries);
            }
        }
        Some(entries)
    }

    /// Strings that follow one another are one string.
    fn strings(&mut self) -> Option<String> {
        let mut text = String::new();
        while let Some(quote) = ['"', '\''].into_iter().find(|&quote| self.eat(quote)) {
            let mut chars = self.0.chars();
            loop {
                match chars.next()? {
                    c if c == quote => break,
                    '\\' => match chars.next()? {
                        'n' => text.push('\n'),
                        'r' => text.push('\r'),
                        't' => text.push('\t'),
                        c @ ('\\' | '"' | '\'') => text.push(c),
                        c @ ('x' | 'u') => {
                            let digits: String = chars.by_ref().take(if c == 'x' { 2 } else { 4 }).collect();
                            text.push(char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?);
                        }
                        c => text.extend(['\\', c]),
                    },
                    c => text.push(c),
                }
            }
            self.0 = chars.as_str();
        }
        Some(text)
    }
}

fn atom(word: &str) -> Option<Raw> {
    match word {
        "True" => return Some(Raw::Bool(true)),
        "False" => return Some(Raw::Bool(false)),
        "None" => return Some(Raw::Null),
        _ => {}
    }
    let unsigned = word.strip_prefix(['-', '+']).unwrap_or(word);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') || word.ends_with('_') || word.contains("__") {
        return None;
    }
    let digits = unsigned.replace('_', "").to_ascii_lowercase();
    let (radix, rest) = match digits.split_at_checked(2) {
        Some(("0x", rest)) => (16, rest),
        Some(("0o", rest)) => (8, rest),
        Some(("0b", rest)) => (2, rest),
        _ if digits.contains(['.', 'e']) => {
            return word.replace('_', "").parse().ok().filter(|value: &f64| value.is_finite()).map(Raw::Float);
        }
        _ if digits.starts_with('0') && digits.bytes().any(|digit| digit != b'0') => return None,
        _ => (10, digits.as_str()),
    };
    let value = i64::from_str_radix(rest, radix).ok().filter(|_| !rest.starts_with(['-', '+']))?;
    Some(Raw::Int(if word.starts_with('-') { -value } else { value }))
}
