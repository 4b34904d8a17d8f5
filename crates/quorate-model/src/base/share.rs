//! So many hosts, or so many in a hundred.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    Count(u16),
    Percent(u8),
}

impl Share {
    /// Rounded down, and at least one.
    pub fn of(self, all: usize) -> usize {
        match self {
            Self::Count(count) => count.into(),
            Self::Percent(percent) => all * usize::from(percent) / 100,
        }
        .max(1)
    }
}

impl Serialize for Share {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Count(count) => count.serialize(serializer),
            Self::Percent(percent) => format!("{percent}%").serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let share = match text.trim().strip_suffix('%') {
            Some(percent) => {
                percent.trim().parse().ok().filter(|percent| (1..=100).contains(percent)).map(Self::Percent)
            }
            None => text.trim().parse().ok().map(Self::Count),
        };
        share.ok_or_else(|| D::Error::custom(format!("{text:?} is not a number of hosts: write it as in 2, or 20%")))
    }
}
