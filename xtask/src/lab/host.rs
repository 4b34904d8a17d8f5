//! The names and addresses of the lab's hosts.

use std::fmt;
use std::str::FromStr;

/// Where the operator sits, and the hosts' default gateway.
pub const OPERATOR: &str = "198.18.1.1";
pub const MAX_HOSTS: u8 = 100;

/// Host `nI`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(pub u8);

impl Host {
    /// The hosts `n1` to `nCOUNT`.
    pub fn first(count: u8) -> Vec<Host> {
        (1..=count).map(Host).collect()
    }

    pub fn name(self) -> String {
        self.to_string()
    }

    pub fn lan(self) -> String {
        format!("198.18.1.{}", 10 + self.0)
    }

    /// Its address on the first card once the lab has IPv6.
    pub fn lan6(self) -> String {
        format!("fd00:1::{}", 10 + self.0)
    }

    pub fn back(self) -> String {
        format!("198.18.2.{}", 10 + self.0)
    }

    pub fn namespace(self) -> String {
        format!("quorate-lab-{self}")
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0)
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let number = name.strip_prefix('n').and_then(|digits| digits.parse().ok());
        number.filter(|n| (1..=MAX_HOSTS).contains(n)).map(Host).ok_or(format!("hosts are called n1 to n{MAX_HOSTS}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lab_names_parse() {
        assert_eq!("n3".parse::<Host>().unwrap().back(), "198.18.2.13");
        for name in ["", "n", "n0", "n101", "3", "../n1", "n1/.."] {
            assert!(name.parse::<Host>().is_err(), "{name}");
        }
    }
}
