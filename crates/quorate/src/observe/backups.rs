//! The schedule of backups that the control planes get, and how their backups have gone.

use quorate_model::base::Secret;
use quorate_model::cluster::ProxyVariables;
use quorate_model::cluster::Secrets;
use quorate_model::cluster::Settings;
use quorate_model::observed::installation::{host_of, port_of};
use quorate_model::spec::BucketSpec;
use quorate_model::spec::Origins;
use quorate_model::stored::backup::Bucket;
use quorate_model::stored::backup::is_recipient;
use quorate_shared::backup::file;
use std::collections::BTreeMap;

use futures::future::join_all;
use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;
use quorate_model::rpc::{ListStoredBackups, ReadBackupHistory};
use quorate_model::spec::{BackupsSpec, Loaded, omitted};
use quorate_model::stored::{Backup, SCHEDULE, Schedule, Shelves, Standing};

use crate::input::{spec_file, supplied};
use crate::observe::registries;
use crate::remote::fleet::Fleet;

/// Gives the settings the cluster file's text and the schedule: what is written, over the one that runs.
pub async fn complete(
    Cluster { secrets, settings, .. }: &mut Cluster,
    loaded: &Loaded,
    fleet: &Fleet,
    observed: &Observation,
    restored: Option<&Backup>,
) -> Vec<Finding> {
    let (spec, mut findings) = (spec_file::as_written(loaded), Vec::new());
    let holders = observed.records().filter(|(_, record)| record.owned.files.contains(SCHEDULE)).map(|(name, _)| name);
    let copies = join_all(holders.map(|name| supplied::first_copy(fleet, [name].into_iter(), SCHEDULE))).await;
    let parsed: Vec<Option<Schedule>> =
        copies.iter().flatten().filter_map(|text| serde_json::from_str(text).ok()).collect();
    let has_file = copies.iter().any(Option::is_some);
    if has_file && parsed.is_empty() && loaded.spec.backups.is_none() {
        let fix = "write the whole `backups` section, or `backups: {enabled: false}`";
        findings.push(Code::FileLost.error(format!("{SCHEDULE} is damaged on every control plane"), fix));
    }
    let running = parsed.into_iter().flatten().max_by_key(|own| own.serial);
    let kept = running.as_ref().map(Schedule::as_spec).or_else(|| restored?.schedule());
    let mut recipients = loaded.spec.backups.iter().flat_map(|backups| backups.recipients.iter().flatten());
    if let Some(index) = recipients.position(|key| is_recipient(key) && !file::is_public_key(key)) {
        let message =
            format!("key {} of {} is cut short or mistyped", index + 1, loaded.origins.describe("backups.recipients"));
        findings.push(Code::InvalidSetting.error(message, "copy the public key again, whole"));
    }
    let usual = (settings.tuning.hardened && !has_file).then(BackupsSpec::default);
    let whole: Option<BackupsSpec> = omitted::filled(&loaded.spec.backups, &kept).or(usual);
    let wanted = whole.filter(|whole| whole.enabled != Some(false)).map(|whole| {
        let secret = whole.bucket().and_then(|s3| {
            let place = loaded.origins.describe("backups.s3");
            let fields = [("url", &s3.server()), ("bucket", &s3.bucket), ("accessKeyId", &s3.access_key_id)];
            for (field, _) in fields.into_iter().filter(|(_, value)| value.is_none()) {
                findings.push(Code::InvalidSetting.error(format!("{place} has no `{field}`"), "write it"));
            }
            let kept = running
                .clone()
                .and_then(|running| running.bucket)
                .filter(|kept| Some(&kept.access_key_id) == s3.access_key_id.as_ref());
            let (file, variable, mut own) = (s3.secret_key_file.clone(), s3.secret_key_env.clone(), Vec::new());
            let secret =
                registries::password(&place, file, variable, kept.map(|kept| kept.secret_key).as_ref(), &mut own);
            findings.extend(own.into_iter().map(|finding| renamed(finding, "secretKey", "secret key")));
            secret
        });
        let mut new = Schedule::new(&whole, secret, spec.clone());
        if let Some((bucket, s3)) = new.bucket.as_mut().zip(whole.bucket()) {
            let kept = running.as_ref().and_then(|running| running.bucket.as_ref());
            findings.extend(complete_bucket(bucket, s3, kept, &loaded.origins));
            bucket.proxy = proxy_for(&bucket.url, settings, secrets);
        }
        let serial =
            |old: &Schedule| old.serial + u64::from((old.as_spec(), &old.bucket) != (new.as_spec(), &new.bucket));
        Schedule { serial: running.as_ref().map_or(0, serial), ..new }
    });
    secrets.backups =
        (wanted.is_some() || has_file || settings.tuning.hardened).then(|| Schedule::file(wanted.as_ref()));
    secrets.spec = Some(spec);
    findings
}

/// Adds the session's token and the CA. A token lasts as long as the keys that it came with.
fn complete_bucket(bucket: &mut Bucket, s3: &BucketSpec, kept: Option<&Bucket>, origins: &Origins) -> Vec<Finding> {
    let token =
        kept.filter(|kept| kept.access_key_id == bucket.access_key_id).and_then(|kept| kept.session_token.as_ref());
    let (file, variable, mut own) = (s3.session_token_file.clone(), s3.session_token_env.clone(), Vec::new());
    if file.is_some() || variable.is_some() || token.is_some() {
        bucket.session_token = registries::password(&origins.describe("backups.s3"), file, variable, token, &mut own);
    }
    let mut findings = Vec::from_iter(own.into_iter().map(|finding| renamed(finding, "sessionToken", "session token")));
    bucket.ca = match s3.ca_file.as_deref() {
        None => kept.and_then(|kept| kept.ca.clone()),
        Some("") => None,
        Some(path) => registries::authorities(path)
            .map_err(|why| {
                findings.push(Code::InvalidSetting.error(
                    format!("{} {why}", origins.describe("backups.s3.caFile")),
                    "name a PEM file with the CA's certificate",
                ));
            })
            .ok(),
    };
    findings
}

fn proxy_for(url: &str, settings: &Settings, secrets: &Secrets) -> Option<Secret> {
    let (proxy, is_https) = (settings.proxy.as_ref()?, url.starts_with("https"));
    let through = Some(proxy.full_url(secrets.proxy.as_ref()));
    let variables = ProxyVariables { http: through.clone(), https: through, no_proxy: proxy.no_proxy.join(",") };
    variables.proxy_for(is_https, host_of(url), port_of(url).unwrap_or(if is_https { 443 } else { 80 })).cloned()
}

/// A finding about a password, for another secret.
fn renamed(finding: Finding, field: &str, name: &str) -> Finding {
    let renamed = |text: String| text.replace("`password", &format!("`{field}")).replace("password", name);
    Finding { message: renamed(finding.message), fix: renamed(finding.fix), ..finding }
}

/// Of the control planes that answer.
pub async fn standings(fleet: &Fleet, observed: &Observation) -> BTreeMap<NodeName, Standing> {
    let servers = observed.facts.iter().filter(|(_, facts)| facts.installation.api_server().is_some());
    let asked = servers.map(async |(name, _)| Some((name.clone(), fleet.call(name, ReadBackupHistory).await.ok()?)));
    join_all(asked).await.into_iter().flatten().collect()
}

/// Of those of `hosts` that answer.
pub async fn shelves(fleet: &Fleet, hosts: impl IntoIterator<Item = &NodeName>) -> Shelves {
    let asked =
        hosts.into_iter().map(async |name| Some((name.clone(), fleet.call(name, ListStoredBackups).await.ok()?)));
    join_all(asked).await.into_iter().flatten().collect()
}
