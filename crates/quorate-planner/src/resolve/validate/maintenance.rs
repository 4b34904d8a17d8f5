//! The `backups`, `certificates`, `upgrade` and `metrics` sections.

use quorate_model::base::layout::*;
use quorate_model::base::{Code, EPOCH_PORT, Finding, Span, StaticPod};
use quorate_model::spec::{BackupsSpec, BucketSpec, Origins, Spec};
use quorate_model::stored::backup;

use super::is_plain;

const SHORTEST_LIFETIME: Span = Span::minutes(1);
/// That of a CA which Quorate makes.
const LONGEST_LIFETIME: Span = Span::days(3650);
const SHORTEST_PERIOD: Span = Span { seconds: 10 };
const TAKEN_PORTS: [u16; 12] = [
    22,
    EPOCH_PORT,
    ETCD_CLIENT_PORT,
    ETCD_PEER_PORT,
    ETCD_METRICS_PORT,
    API_PORT,
    BALANCER_PORT,
    10248,
    KUBELET_PORT,
    10256,
    StaticPod::ControllerManager.port(),
    StaticPod::Scheduler.port(),
];
/// What a reset or a reboot empties.
const PASSING_FOLDERS: [&str; 9] =
    [STATE_DIR, KUBELET_DIR, ETCD_DATA_DIR, "/var/lib/containerd", "/tmp", "/run", "/dev", "/proc", "/sys"];

/// A field, what is wrong with it, and the fix.
type Fault = (&'static str, String, &'static str);

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut faults: Vec<Fault> = spec.backups.iter().flat_map(|own| backups(own, spec)).collect();
    let lifetime = spec.certificates.lifetime;
    let is_allowed = |span: Span| (SHORTEST_LIFETIME..=LONGEST_LIFETIME).contains(&span);
    if lifetime.is_some_and(|span| !is_allowed(span)) {
        let fault = format!("is not between {SHORTEST_LIFETIME} and {LONGEST_LIFETIME}");
        faults.push(("certificates.lifetime", fault, "write a time such as 90d"));
    }
    if spec.upgrade.max_unavailable == Some(quorate_model::base::Share::Count(0)) {
        faults.push(("upgrade.maxUnavailable", "would let no worker be upgraded".into(), "write 1 or more"));
    }
    if spec.metrics.port.is_some_and(|port| TAKEN_PORTS.contains(&port)) {
        faults.push(("metrics.port", "is a port that the hosts need".into(), "choose another, such as 9445"));
    }
    let refusal =
        |(field, fault, fix): Fault| Code::InvalidSetting.error(format!("{} {fault}", origins.describe(field)), fix);
    let short = lifetime.filter(|span| is_allowed(*span) && *span < Span::days(7)).map(|span| {
        let place = origins.describe("certificates.lifetime");
        let message =
            format!("{place} is {span}, so a host that is off for a third of that may need `quorate certs renew`");
        Code::CertificatesShortLived.warning(message, "write 30d or more for a cluster that matters")
    });
    faults.into_iter().map(refusal).chain(short).collect()
}

fn backups(backups: &BackupsSpec, spec: &Spec) -> Vec<Fault> {
    let mut faults: Vec<Fault> = backups.s3.iter().flat_map(bucket).collect();
    if backups.every.is_some_and(|span| span < SHORTEST_PERIOD) {
        faults.push(("backups.every", format!("is less than {SHORTEST_PERIOD}"), "write a time such as 6h"));
    }
    if backups.keep == Some(0) {
        faults.push(("backups.keep", "would keep no backup".into(), "write 1 or more, or `enabled: false`"));
    }
    if let Some(directory) = &backups.directory {
        let path = std::path::Path::new(directory);
        let mut passing = PASSING_FOLDERS.into_iter().chain(spec.etcd.data_dir.as_deref());
        let fix = "name a folder such as /var/backups/quorate";
        if !path.is_absolute() || directory.contains(char::is_control) || directory.split('/').any(|part| part == "..")
        {
            faults.push(("backups.directory", "is not a plain absolute path".into(), fix));
        } else if let Some(folder) = passing.find(|folder| path.starts_with(folder)) {
            faults.push(("backups.directory", format!("is in {folder}, which a reset or a reboot empties"), fix));
        }
    }
    // It is not quoted, since it may be the private key.
    if backups.recipients.iter().flatten().any(|key| !backup::is_recipient(key)) {
        let fix = "list public keys, which start with age1 or ssh-";
        faults.push(("backups.recipients", "has an entry that is no public key".into(), fix));
    }
    faults
}

fn bucket(s3: &BucketSpec) -> Vec<Fault> {
    let is_server = |url: &str| {
        let server = ["https://", "http://"].into_iter().find_map(|scheme| url.strip_prefix(scheme));
        server.is_some_and(|rest| !rest.is_empty() && is_plain(rest.trim_end_matches('/'), ".-:[]"))
    };
    let is_prefix = |own: &str| is_plain(own, "/.-_") && !own.starts_with('/') && !own.contains("..");
    let mut faults = Vec::new();
    if !s3.url.as_deref().is_none_or(is_server) {
        let fix = "write it with no path or password, as in https://s3.example.org";
        faults.push(("backups.s3.url", "is not a server's URL".into(), fix));
    }
    if s3.bucket.as_deref().is_some_and(|name| name.is_empty() || !is_plain(name, ".-_")) {
        let fix = "write the name alone, and any folder as `prefix`";
        faults.push(("backups.s3.bucket", "is not a bucket's name".into(), fix));
    }
    if !s3.prefix.as_deref().is_none_or(is_prefix) {
        faults.push(("backups.s3.prefix", "is not the start of a plain name".into(), "write it as in clusters/prod/"));
    }
    if s3.region.as_deref().is_some_and(|name| name.is_empty() || !is_plain(name, "-_")) {
        faults.push(("backups.s3.region", "is not a region's name".into(), "write it as in eu-west-1"));
    }
    if s3.secret_key_file.is_some() && s3.secret_key_env.is_some() {
        faults.push(("backups.s3.secretKeyEnv", "stands beside `secretKeyFile`".into(), "keep one of the two"));
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults(fields: &str) -> Vec<String> {
        let text = format!("apiVersion: quorate/v1\nname: a\nhosts: [{{name: a, roles: [etcd]}}]\n{fields}\n");
        let loaded = quorate_model::spec::parse("c.yaml", text.as_bytes()).unwrap();
        findings(&loaded.spec, &loaded.origins).into_iter().map(|finding| finding.message).collect()
    }

    #[test]
    fn each_bad_field_is_named_with_its_line() {
        let s3 = |rest: &str| format!("backups: {{s3: {{accessKeyId: k, {rest}}}}}");
        for (fields, words) in [
            ("backups: {every: 5s}".to_owned(), "less than 10s"),
            ("backups: {keep: 0}".into(), "no backup"),
            ("backups: {directory: backups}".into(), "absolute"),
            ("backups: {directory: /var/lib/quorate/b}".into(), "a reset"),
            ("backups: {recipients: [AGE-SECRET-KEY-1X]}".into(), "no public key"),
            (s3("bucket: b, url: 'https://k:hunter2@s3.test'"), "URL"),
            (s3("bucket: b/c, url: 'https://s3.test'"), "bucket's name"),
            ("certificates: {lifetime: 30s}".into(), "between 1m and 3650d"),
            ("upgrade: {maxUnavailable: 0}".into(), "no worker"),
            ("metrics: {port: 6443}".into(), "hosts need"),
        ] {
            let found = faults(&fields);
            assert!(matches!(&found[..], [one] if one.contains(words) && one.contains("c.yaml:4")), "{found:?}");
            assert!(!found[0].contains("hunter2") && !found[0].contains("SECRET"));
        }
        assert_eq!(faults(&s3("bucket: b, url: 'http://[::1]:9000/', prefix: a/b/")), [""; 0]);
    }
}
