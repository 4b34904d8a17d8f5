//! The flags that etcd 3.6 renamed or dropped, and that 3.7 no longer knows.

use quorate_model::base::Version;
use quorate_model::cluster::Flags;
use quorate_model::observed::installation::edit::Changes;

const PREFIX: &str = "experimental-";

/// The switches that became feature gates. The other experimental flags only lost their prefix.
const GATES: [(&str, &str); 6] = [
    ("compact-hash-check-enabled", "CompactHashCheck"),
    ("enable-lease-checkpoint", "LeaseCheckpoint"),
    ("enable-lease-checkpoint-persist", "LeaseCheckpointPersist"),
    ("initial-corrupt-check", "InitialCorruptCheck"),
    ("stop-grpc-service-on-defrag", "StopGRPCServiceOnDefrag"),
    ("txn-mode-write-with-shared-buffer", "TxnModeWriteWithSharedBuffer"),
];

fn is_of_v2(flag: &str) -> bool {
    ["enable-v2", "experimental-enable-v2v3"].contains(&flag) || flag.starts_with("proxy")
}

pub fn is_removed(flag: &str, etcd: Version) -> bool {
    etcd.minor >= 6 && is_of_v2(flag)
        || etcd.minor >= 7 && (flag.starts_with(PREFIX) || ["discovery", "discovery-proxy"].contains(&flag))
}

/// What gives another tool's member the same settings in the spelling of `etcd`. A use of the v2 API stays.
pub fn modernised(flags: &Flags, etcd: Version) -> Changes {
    let mut changes = Changes::new();
    let mut gates = Vec::from_iter(flags.get("feature-gates").cloned());
    for (flag, value) in flags.iter().filter(|_| etcd.minor >= 6) {
        if is_of_v2(flag) {
            changes.extend(["false", "off"].contains(&value.to_lowercase().as_str()).then(|| (flag.clone(), None)));
        } else if let Some(name) = flag.strip_prefix(PREFIX) {
            changes.insert(flag.clone(), None);
            match GATES.iter().find(|(old, _)| *old == name) {
                Some((_, gate)) => {
                    gates.push(format!("{gate}={}", value.to_lowercase()));
                    changes.insert("feature-gates".to_owned(), Some(gates.join(",")))
                }
                None => changes.insert(name.to_owned(), Some(value.clone())),
            };
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_kubeadm_and_kubespray_set_gets_its_new_spelling() {
        let old = [
            ("experimental-initial-corrupt-check", "True"),
            ("experimental-watch-progress-notify-interval", "5s"),
            ("proxy", "off"),
            ("enable-v2", "true"),
            ("name", "n1"),
        ];
        let old: Flags = old.map(|(flag, value)| (flag.to_owned(), value.to_owned())).into();
        assert_eq!(modernised(&old, Version::new(3, 5, 33)), Changes::new());
        let changes = modernised(&old, Version::new(3, 6, 14));
        let expected = [
            ("experimental-initial-corrupt-check", None),
            ("experimental-watch-progress-notify-interval", None),
            ("feature-gates", Some("InitialCorruptCheck=true")),
            ("proxy", None),
            ("watch-progress-notify-interval", Some("5s")),
        ];
        assert_eq!(Vec::from_iter(changes.iter().map(|(flag, value)| (flag.as_str(), value.as_deref()))), expected);
    }
}
