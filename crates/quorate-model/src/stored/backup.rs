//! What a backup says of itself, and how a control plane is told to take them.
//!
//! Users store these formats, so every later release must read every [`FORMAT`] up to its own.

pub use super::backup_history::*;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::base::{File, NodeName, Secret, Span, list};
use crate::cluster::{Secrets, Settings};
use crate::spec::{BackupsSpec, BucketSpec, Spec};
use crate::stored::Identity;

pub const FORMAT: u32 = 1;
pub const DIRECTORY: &str = "/var/backups/quorate";
pub const SCHEDULE: &str = "/etc/quorate/backups.json";
pub const HISTORY: &str = "/var/lib/quorate/backups.json";
/// A backup that failed is tried again after this, if the next is not due sooner.
const RETRY: Span = Span::minutes(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub version: u32,
    /// Seconds since 1970.
    pub taken: i64,
    pub host: NodeName,
    pub cluster: Identity,
    #[serde(with = "super::settings::StoredSettings")]
    pub settings: Settings,
    /// Whether the API server was given keys for Secrets.
    pub encrypted: bool,
    /// The schedule that ran, without the bucket's secret key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backups: Option<BackupsSpec>,
    /// The control planes' addresses. The first release did not note them.
    #[serde(default)]
    pub servers: BTreeSet<std::net::IpAddr>,
}

impl Manifest {
    /// The settings with which blank hosts take the cluster up. They get Quorate's own layout, whoever made it.
    pub fn settings_anew(&self, restore_id: &str) -> Settings {
        let restore_id = Some(restore_id.to_owned());
        Settings { adopted_from: None, etcd_layout: Default::default(), restore_id, ..self.settings.clone() }
    }
}

/// Whether `age` would take this for a public key.
pub fn is_recipient(text: &str) -> bool {
    ["age1", "ssh-"].iter().any(|start| text.starts_with(start)) && !text.contains(char::is_control)
}

/// All of a backup but etcd's snapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct Backup {
    pub manifest: Manifest,
    pub spec: Secret,
    /// By their names among the shared keys.
    pub keys: BTreeMap<String, Secret>,
    /// The other files that the control plane's flags name, by path.
    pub files: BTreeMap<String, Secret>,
}

impl Backup {
    /// The cluster file with which it was taken.
    pub fn file(&self) -> Option<Spec> {
        Some(crate::spec::parse("cluster.yaml", self.spec.expose().as_bytes()).ok()?.spec)
    }

    /// The schedule that omitted fields keep in a restore. A manifest of the first release lacks it.
    pub fn schedule(&self) -> Option<BackupsSpec> {
        let mut kept =
            self.manifest.backups.clone().or_else(|| self.file()?.backups).filter(|own| own.enabled != Some(false))?;
        kept.s3.iter_mut().for_each(|s3| (s3.secret_key_file, s3.session_token_file, s3.ca_file) = Default::default());
        Some(kept)
    }
}

/// What only the operator's side can say of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub host: NodeName,
    pub cluster: Identity,
    #[serde(with = "super::settings::StoredSettings")]
    pub settings: Settings,
    pub spec: Secret,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Schedule {
    pub version: u32,
    /// Rises with each change, so that a control plane which was away does not bring an old schedule back.
    #[serde(default)]
    pub serial: u64,
    pub every: Span,
    pub keep: u16,
    pub directory: String,
    pub recipients: Vec<String>,
    pub bucket: Option<Bucket>,
    pub spec: Secret,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bucket {
    pub url: String,
    pub name: String,
    pub region: String,
    pub prefix: String,
    pub access_key_id: String,
    pub secret_key: Secret,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session_token: Option<Secret>,
    /// As PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Secret>,
}

impl Schedule {
    /// `written` has what it omitted filled in. A bucket that lacks a field or its secret key is left out.
    pub fn new(written: &BackupsSpec, secret_key: Option<Secret>, spec: Secret) -> Self {
        let bucket = written.bucket().cloned().and_then(|s3| {
            Some(Bucket {
                url: s3.server()?,
                name: s3.bucket?,
                region: s3.region.unwrap_or_else(|| "us-east-1".to_owned()),
                prefix: s3.prefix.unwrap_or_default(),
                access_key_id: s3.access_key_id?,
                secret_key: secret_key?,
                session_token: None,
                ca: None,
                proxy: None,
            })
        });
        Self {
            version: FORMAT,
            serial: 0,
            every: written.every.unwrap_or(Span::minutes(6 * 60)),
            keep: written.keep.unwrap_or(14),
            directory: written.directory.clone().unwrap_or_else(|| DIRECTORY.to_owned()),
            recipients: written.recipients.clone().unwrap_or_default(),
            bucket,
            spec,
        }
    }

    /// The section that gives this schedule, with every field written but those for the secret key.
    pub fn as_spec(&self) -> BackupsSpec {
        let s3 = self.bucket.clone().map(|bucket| BucketSpec {
            url: Some(bucket.url),
            bucket: Some(bucket.name),
            region: Some(bucket.region),
            prefix: Some(bucket.prefix),
            access_key_id: Some(bucket.access_key_id),
            ..BucketSpec::default()
        });
        let (directory, recipients) = (Some(self.directory.clone()), Some(self.recipients.clone()));
        BackupsSpec { enabled: None, every: Some(self.every), keep: Some(self.keep), directory, recipients, s3 }
    }

    /// With no schedule, the file stays and says so, so that ending one is a change like any other.
    pub fn file(schedule: Option<&Self>) -> File {
        File::private(SCHEDULE, &Secret::new(format!("{:#}\n", serde_json::json!(schedule))))
    }

    /// `None` also for a file that is damaged.
    pub fn read(file: &File) -> Option<Self> {
        serde_json::from_str(&file.text).ok().flatten()
    }

    pub fn is_due(&self, history: &History, now: i64) -> bool {
        // A clock that was set back must not put the next one off for good.
        let has_passed = |since: i64, span: Span| now.abs_diff(since) >= span.seconds;
        history.last_good.as_ref().is_none_or(|good| has_passed(good.time, self.every))
            && history.failure.as_ref().is_none_or(|failure| has_passed(failure.time, RETRY.min(self.every)))
    }
}

/// The names of one host's backups of one kind, which sort by age. Two clusters of one name differ in their IDs.
pub struct Series {
    pub stem: String,
    cluster_id: String,
    id: String,
}

const ENDS: [&str; 2] = [".tar.gz", ".tar.gz.age"];

impl Series {
    pub fn of_host(cluster: &Identity, settings: &Settings, host: &NodeName) -> Self {
        Self::new(cluster, settings.restore_id.as_deref(), host.as_str())
    }

    pub fn before_upgrades(cluster: &Identity, settings: &Settings) -> Self {
        Self::new(cluster, settings.restore_id.as_deref(), "before-upgrade")
    }

    /// A cluster that was restored on other hosts may run beside its original, so it has series of its own.
    fn new(cluster: &Identity, restore_id: Option<&str>, kind: &str) -> Self {
        let plain = |id: &str, most| id.chars().filter(char::is_ascii_alphanumeric).take(most).collect::<String>();
        let cluster_id = plain(&cluster.id, 16);
        let id = format!("{cluster_id}{}", plain(restore_id.unwrap_or_default(), 6));
        Self { stem: format!("{}-{kind}", cluster.name), cluster_id, id }
    }

    pub fn name(&self, stamp: &str, encrypted: bool) -> String {
        format!("{}-{stamp}-{}{}", self.stem, self.id, ENDS[usize::from(encrypted)])
    }

    /// A name without an ID, as the first release gave, may be any cluster's.
    pub fn may_hold(&self, name: &str) -> bool {
        parts(name).is_some_and(|(stem, id)| stem == self.stem && id.is_none_or(|id| id.starts_with(&self.cluster_id)))
    }

    /// Whether it may be a backup of the same cluster, from whichever host.
    pub fn may_share_cluster_with(&self, name: &str) -> bool {
        parts(name).is_some_and(|(_, id)| id.is_none_or(|id| id.starts_with(&self.cluster_id)))
    }

    /// All but `newest` and the `keep` - 1 latest others. A name of any other form may be someone else's.
    pub fn surplus(&self, mut names: Vec<String>, newest: &str, keep: u16) -> Vec<String> {
        names.retain(|name| name != newest && parts(name) == Some((&self.stem, Some(&self.id))));
        names.sort();
        names.truncate(names.len().saturating_sub(usize::from(keep).saturating_sub(1)));
        names
    }
}

/// When a backup with this name was taken, as text that sorts, and the start of its cluster's ID.
pub fn taken_and_id(name: &str) -> Option<(&str, &str)> {
    let (stem, id) = parts(name)?;
    Some((name.get(stem.len() + 1..)?.split_inclusive('Z').next()?, id.map_or("", |id| id.get(..16).unwrap_or(id))))
}

/// What stands before the time in a backup's name, and any ID after it.
fn parts(name: &str) -> Option<(&str, Option<&str>)> {
    let is_stamp = |text: &str| {
        text.len() == "20260131T235959Z".len()
            && text.ends_with('Z')
            && text.chars().all(|letter| letter.is_ascii_digit() || "TZ".contains(letter))
    };
    let (rest, last) = ENDS.iter().find_map(|end| name.strip_suffix(end))?.rsplit_once('-')?;
    if is_stamp(last) {
        return Some((rest, None));
    }
    rest.rsplit_once('-').filter(|(_, stamp)| is_stamp(stamp)).map(|(stem, _)| (stem, Some(last)))
}

/// The cluster's backups on one host's disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shelf {
    /// Their sizes, by path.
    pub backups: BTreeMap<String, u64>,
    /// The bytes that the folder for new ones can take.
    pub room: u64,
}

pub type Shelves = BTreeMap<NodeName, Shelf>;

impl Shelf {
    pub fn bytes(&self) -> u64 {
        self.backups.values().fold(0, |sum, bytes| sum.saturating_add(*bytes))
    }

    /// As in "3 backups in /var/backups/quorate".
    pub fn describe(&self) -> String {
        let folders: BTreeSet<&str> = self.backups.keys().filter_map(|path| Some(path.rsplit_once('/')?.0)).collect();
        let count = self.backups.len();
        format!("{count} backup{} in {}", if count == 1 { "" } else { "s" }, list(folders))
    }
}

impl Secrets {
    pub fn schedule(&self) -> Option<Schedule> {
        self.backups.as_ref().and_then(Schedule::read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retention_takes_only_the_hosts_own_oldest_and_never_the_new_one() {
        let of_cluster = |id: &str| Series::new(&Identity { name: "prod".into(), id: id.into() }, None, "n1");
        let series = of_cluster("5eed");
        let own = ["20260101T000000Z", "20260102T000000Z", "20260103T000000Z"].map(|stamp| series.name(stamp, false));
        let (namesakes, unmarked) =
            (of_cluster("f00d").name("20250101T000000Z", false), "prod-n1-20250101T000000Z.tar.gz");
        assert!(series.may_hold(unmarked) && series.may_hold(&own[0]) && !series.may_hold(&namesakes));
        let others = [
            &namesakes,
            &Series::new(&Identity { name: "prod".into(), id: "5eed".into() }, Some("copy"), "n1")
                .name("20250101T000000Z", false),
            unmarked,
            "prod-n1-b-20250101T000000Z-5eed.tar.gz",
            "prod-n1-notes.txt",
            "prod-n1-20250101T000000Z-5eed.tar.gz.keep",
        ];
        let all: Vec<String> = own.iter().cloned().chain(others.map(str::to_owned)).collect();
        assert_eq!(series.surplus(all.clone(), &own[2], 2), own[..1]);
        assert_eq!(series.surplus(all.clone(), &own[2], 3), own[..0]);
        // The clock was set back.
        assert_eq!(series.surplus(all, &own[0], 1), own[1..]);
    }

    #[test]
    fn a_failure_is_retried_sooner_than_the_schedule_says() {
        let schedule = Schedule::new(&BackupsSpec::default(), None, Secret::new(""));
        let at = |time| Some(Attempt { time, note: String::new() });
        let good = History { last_good: at(100_000), ..History::default() };
        let failed = History { failure: at(122_000), ..good.clone() };
        assert!(schedule.is_due(&History::default(), 0));
        assert_eq!([121_599, 121_600, 0].map(|now| schedule.is_due(&good, now)), [false, true, true]);
        assert_eq!([122_299, 122_300].map(|now| schedule.is_due(&failed, now)), [false, true]);
    }
}
