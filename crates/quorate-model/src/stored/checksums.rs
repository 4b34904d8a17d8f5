//! The list of an artifacts directory's files, in the form of `sha256sum`.

use std::collections::BTreeMap;
use std::fmt;

pub const CHECKSUMS: &str = "SHA256SUMS";
const HEADING: &str = "# Quorate bundle, version ";
const FORMAT: u32 = 1;

/// SHA-256 in lower case, by the path below the directory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checksums(pub BTreeMap<String, String>);

impl Checksums {
    /// A list that Quorate did not write may have lines of other kinds. The error starts with a line's number.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut all, mut is_ours) = (BTreeMap::new(), false);
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\n']).map(str::trim)) {
            if let Some(version) = line.strip_prefix(HEADING) {
                if version.parse() != Ok(FORMAT) {
                    return Err(format!("{number}: it has version {version:?}, and this release reads {FORMAT}"));
                }
                is_ours = true;
            } else if let Some((path, sha256)) = entry(line) {
                all.insert(path, sha256);
            } else if is_ours && !line.is_empty() && !line.starts_with('#') {
                return Err(format!("{number}: it is not a SHA-256 and a path"));
            }
        }
        Ok(Self(all))
    }
}

fn entry(line: &str) -> Option<(String, String)> {
    let (sha256, path) = line.split_once([' ', '\t'])?;
    let path = path.trim_start().trim_start_matches('*').trim_start_matches("./");
    (sha256.len() == 64 && hex::decode(sha256).is_ok()).then(|| (path.to_owned(), sha256.to_ascii_lowercase()))
}

impl fmt::Display for Checksums {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADING}{FORMAT}")?;
        self.0.iter().try_for_each(|(path, sha256)| writeln!(f, "{sha256}  {path}"))
    }
}
