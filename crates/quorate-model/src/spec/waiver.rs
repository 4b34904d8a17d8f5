//! Findings that the operator has accepted. They are still shown, and stop nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::base::{Finding, NodeName, catalogue};
use crate::spec::Spec;

/// The code of a finding that exists and may be waived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Waiver(&'static str);

impl FromStr for Waiver {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entry = catalogue::look_up(text)?;
        let code = entry.code;
        match &entry.why_not_waivable {
            Some(why) => Err(format!("`{code}` cannot be waived, since {why}: see `quorate explain {code}`")),
            None => Ok(Self(code)),
        }
    }
}

impl<'de> Deserialize<'de> for Waiver {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Waivers {
    everywhere: BTreeSet<Waiver>,
    by_host: BTreeMap<NodeName, BTreeSet<Waiver>>,
}

impl Waivers {
    pub fn add(&mut self, everywhere: &[Waiver]) {
        self.everywhere.extend(everywhere);
    }

    pub fn add_from(&mut self, spec: &Spec) {
        self.everywhere.extend(spec.waive.iter().flatten());
        for host in &spec.hosts {
            self.by_host.entry(host.name.clone()).or_default().extend(host.waive.iter().flatten());
        }
    }

    /// A finding that blames several hosts needs the waiver of each.
    pub fn cover(&self, finding: &Finding) -> bool {
        let (waiver, hosts) = (Waiver(finding.code.as_str()), finding.at_fault());
        let has_it = |host: &NodeName| self.by_host.get(host).is_some_and(|own| own.contains(&waiver));
        self.everywhere.contains(&waiver) || (!hosts.is_empty() && hosts.iter().all(has_it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Code;
    use crate::spec::parse;
    use crate::testing::name;

    const FILE: &str = "apiVersion: quorate/v1\nname: prod\nwaive: [even-voters]\nhosts:\n\
        - {name: n1, roles: [etcd]}\n- {name: n2, roles: [etcd], waive: [port-blocked]}\n";

    #[test]
    fn a_hosts_waiver_covers_only_what_that_host_is_blamed_for() {
        let mut waivers = Waivers::default();
        waivers.add_from(&parse("c.yaml", FILE.as_bytes()).unwrap().spec);
        let (n1, n2, blocked) = (name("n1"), name("n2"), || Code::PortBlocked.error("", ""));
        assert!(waivers.cover(&Code::EvenVoters.warning("", "").on(&n1)));
        assert!(waivers.cover(&blocked().on(&n2).seen_from([&n1])));
        for other in [blocked(), blocked().on(&n1).seen_from([&n2]), blocked().on_all([&n2, &n1])] {
            assert!(!waivers.cover(&other), "{other:?}");
        }
    }

    #[test]
    fn an_unknown_or_guarding_code_is_refused_with_its_line() {
        for (code, words) in [("port-bloked", "did you mean `port-blocked`?"), ("no-quorum", "cannot be waived")] {
            let error = parse("c.yaml", FILE.replace("port-blocked", code).as_bytes()).unwrap_err();
            assert!(error.line == Some(6) && error.to_string().contains(words), "{error}");
        }
    }
}
