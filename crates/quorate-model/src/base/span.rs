//! A length of time, as people write it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const UNITS: [(char, u64); 4] = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];
const LONGEST: Span = Span::days(36_500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span {
    pub seconds: u64,
}

impl Span {
    pub const fn days(days: u64) -> Self {
        Self { seconds: days * 86_400 }
    }

    pub const fn minutes(minutes: u64) -> Self {
        Self { seconds: minutes * 60 }
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let part = |part: &str| {
            let (letter, unit) = UNITS.into_iter().find(|(letter, _)| part.ends_with(*letter))?;
            Some(u64::from(part.strip_suffix(letter)?.trim().parse::<u32>().ok()?) * unit)
        };
        let parts = text.trim().split_inclusive(|letter: char| letter.is_ascii_alphabetic()).take(UNITS.len() + 1);
        let parts: Option<Vec<u64>> = parts.map(part).collect();
        let span = parts.filter(|parts| parts.len() <= UNITS.len()).map(|parts| Self { seconds: parts.iter().sum() });
        span.filter(|span| span.seconds > 0 && *span <= LONGEST).ok_or_else(|| {
            format!("{text:?} is not a length of time of at most {LONGEST}: write a number and its unit, as in 30m, 6h or 90d")
        })
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |(_, unit): &(char, u64)| self.seconds >= *unit && self.seconds.is_multiple_of(*unit);
        let (letter, unit) = UNITS.into_iter().find(fits).unwrap_or(('s', 1));
        write!(f, "{}{letter}", self.seconds / unit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_read_as_written_and_print_in_their_largest_whole_unit() {
        for (text, shown) in [("90s", "90s"), ("1h30m", "90m"), (" 48h ", "2d"), ("8760h0m0s", "365d"), ("6 h", "6h")] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), shown);
        }
        for text in ["", "6", "0h", "-1h", "1.5h", "1y", "h", "36501d", "99999999999d", "1s1s1s1s1s"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
