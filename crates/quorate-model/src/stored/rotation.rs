//! Replacing the CAs or the other shared keys in three phases, so that no host ever meets a key that it does not trust.

use crate::base::layout::ENCRYPTION_KEY;
use crate::cluster::{encryption_config, encryption_keys};
use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::Secret;

/// One of version 1 has only CAs.
pub const FORMAT: u32 = 2;
/// On every control plane, from before the first change until after the last.
pub const JOURNAL: &str = "/var/lib/quorate/ca-rotation.json";

/// The API's path for the Secrets whose tokens never expire.
pub const LASTING_TOKENS: &str = "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io/service-account-token";
/// The certificate with which the controller manager signs meanwhile.
pub const SIGNER: &str = "/etc/kubernetes/pki/quorate-signer.crt";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Both are trusted, and the old ones sign.
    Trust,
    /// Both are trusted, and the new ones sign.
    Sign,
    /// Only the new ones are left.
    Retire,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Trust => "1 of 3: trust the new keys beside the old",
            Self::Sign => "2 of 3: use the new keys for everything",
            Self::Retire => "3 of 3: stop trusting the old keys",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub version: u32,
    pub phase: Phase,
    pub finished: bool,
    /// What is replaced, by the names among the shared keys.
    pub old: BTreeMap<String, Secret>,
    pub new: BTreeMap<String, Secret>,
}

impl Rotation {
    /// The phase to run now, from the journals of all control planes. `None` if no rotation is under way.
    pub fn next(journals: impl IntoIterator<Item = Self>) -> Option<Self> {
        let furthest = journals.into_iter().max_by_key(|journal| (journal.phase, journal.finished))?;
        let phase = match (furthest.phase, furthest.finished) {
            (Phase::Trust, true) => Phase::Sign,
            (Phase::Sign, true) => Phase::Retire,
            (phase, _) => phase,
        };
        Some(Self { phase, finished: false, ..furthest })
    }

    /// The certificate of the cluster's CA that signs in this phase.
    pub fn signer(&self) -> Option<&str> {
        if self.phase == Phase::Trust { &self.old } else { &self.new }.get("ca.crt").map(Secret::expose)
    }

    pub fn replaces_authorities(&self) -> bool {
        self.new.contains_key("ca.key")
    }

    /// Those for service accounts' tokens and for Secrets.
    pub fn replaces_keys(&self) -> bool {
        self.new.contains_key("sa.key")
    }

    /// The files as they are in this phase. The signer comes first in a bundle.
    pub fn files(&self) -> BTreeMap<String, Secret> {
        let (signer, other) = if self.phase == Phase::Trust { (&self.old, &self.new) } else { (&self.new, &self.old) };
        let file = |(name, first): (&String, &Secret)| {
            let both = match other.get(name).filter(|_| !name.ends_with(".key") && self.phase != Phase::Retire) {
                None => first.clone(),
                Some(second) if name == ENCRYPTION_KEY => {
                    encryption_config(&[first, second].map(encryption_keys).concat(), true)
                }
                Some(second) => Secret::new(format!("{}\n{}", first.expose().trim_end(), second.expose())),
            };
            (name.clone(), both)
        };
        signer.iter().map(file).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(phase: Phase, finished: bool) -> Rotation {
        let pair =
            |age: &str| ["ca.crt", "ca.key"].map(|name| (name.to_owned(), Secret::new(format!("{age}\n")))).into();
        Rotation { version: FORMAT, phase, finished, old: pair("old"), new: pair("new") }
    }

    #[test]
    fn a_phase_is_repeated_until_some_host_says_that_it_is_finished() {
        let next = |journals: &[(Phase, bool)]| {
            Rotation::next(journals.iter().map(|&(phase, finished)| at(phase, finished))).map(|next| next.phase)
        };
        assert_eq!(next(&[]), None);
        assert_eq!(next(&[(Phase::Trust, false)]), Some(Phase::Trust));
        assert_eq!(next(&[(Phase::Trust, false), (Phase::Trust, true)]), Some(Phase::Sign));
        assert_eq!(next(&[(Phase::Sign, false), (Phase::Trust, true)]), Some(Phase::Sign));
        assert_eq!(next(&[(Phase::Sign, true)]), Some(Phase::Retire));
    }

    #[test]
    fn each_phase_trusts_the_signer_of_the_one_before_and_after() {
        let texts = |phase| at(phase, false).files().values().map(|text| text.expose().to_owned()).collect::<Vec<_>>();
        assert_eq!(texts(Phase::Trust), ["old\nnew\n", "old\n"]);
        assert_eq!(texts(Phase::Sign), ["new\nold\n", "new\n"]);
        assert_eq!(texts(Phase::Retire), ["new\n", "new\n"]);
    }
}
