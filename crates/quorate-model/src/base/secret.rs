//! Text that must never be printed.

use std::fmt;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

/// A key or password. It has no `Display`, and its `Debug` shows nothing.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// A URL without its password, and that password. It works on the text, so that a malformed URL gives none away.
pub fn split_password(url: &str) -> (String, Option<Secret>) {
    let url = url.trim().trim_end_matches('/');
    let start = ["http://", "https://"].iter().find(|scheme| url.starts_with(**scheme)).map_or(0, |it| it.len());
    let (scheme, rest) = url.split_at(start);
    let Some((login, host)) = rest.rsplit_once('@') else { return (url.to_owned(), None) };
    let Some((user, password)) = login.split_once(':') else { return (url.to_owned(), None) };
    (format!("{scheme}{user}@{host}"), Some(Secret::new(percent_decode_str(password).decode_utf8_lossy())))
}
