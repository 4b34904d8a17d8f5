//! Reads the CAs and passwords that the spec names, and has each host prove that it can pull.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use futures::StreamExt;
use futures::future::join_all;
use quorate_model::base::{Code, Finding, NodeName, Secret, Severity, server_of};
use quorate_model::cluster::{CONTAINERD_CONFIG, Cluster, PROXY_ENV, ProxyVariables, Secrets, Settings, settings};
use quorate_model::observed::{Observation, containerd};
use quorate_model::rpc::{Inspect, InspectPolicy};
use quorate_model::spec::{Loaded, Origins};
use quorate_planner::check::registries::Attempt;
use quorate_planner::check::{pulls, registries};
use quorate_planner::plan::{Inputs, Plan};
use quorate_shared::bounded;

use crate::remote::fleet::Fleet;

const MAX_FILE_KIB: usize = 256;
/// A registry may take many logins at once for an attack.
const PROBES_AT_ONCE: usize = 32;

/// The passwords that the hosts have now.
#[derive(Default)]
struct Running {
    logins: BTreeMap<String, (String, Secret)>,
    proxy: Option<Secret>,
}

/// Gives `settings` its CAs and passwords: from where the spec says, else those that the hosts have.
pub async fn complete(cluster: &mut Cluster, loaded: &Loaded, fleet: &Fleet, observed: &Observation) -> Vec<Finding> {
    let running = running(&cluster.settings, fleet, observed).await;
    fill(&mut cluster.settings, &mut cluster.secrets, loaded, &running)
}

/// For `check --offline`, which cannot know whether the hosts have a password already.
pub fn file_findings(loaded: &Loaded) -> Vec<Finding> {
    let (mut settings, mut secrets) = (settings::resolve(&loaded.spec, None), Secrets::written(&loaded.spec));
    let mut findings = fill(&mut settings, &mut secrets, loaded, &Running::default());
    findings.iter_mut().filter(|it| it.code == Code::PasswordMissing).for_each(|it| it.severity = Severity::Warning);
    findings
}

async fn running(settings: &Settings, fleet: &Fleet, observed: &Observation) -> Running {
    let proxy = settings.proxy.as_ref().filter(|proxy| proxy.needs_password());
    if proxy.is_none() && settings.images.registries.values().all(|registry| registry.username.is_none()) {
        return Running::default();
    }
    let mut members: Vec<_> = observed.records().collect();
    // The last one counts. A changed password reaches only the containerd that Quorate looks after.
    members.sort_by_key(|(_, record)| (record.owned.files.contains(CONTAINERD_CONFIG), record.claim.revision));
    let of_member = async |name: &NodeName| {
        let (session, read) = (fleet.get(name).ok()?, [CONTAINERD_CONFIG, PROXY_ENV].map(str::to_owned).into());
        let seen = session.call(Inspect { read, ..Inspect::default() }).await.ok()?;
        let variables = match (seen.files.get(PROXY_ENV), proxy) {
            (Some(file), _) => ProxyVariables::parse(file.text.lines()),
            (None, Some(_)) => session.call(InspectPolicy).await.unwrap_or_default().containerd_proxy,
            (None, None) => ProxyVariables::default(),
        };
        let logins = seen.files.get(CONTAINERD_CONFIG).map(|config| containerd::logins(&config.text));
        let proxy = proxy.and_then(|proxy| containerd::proxy_password(&variables, &proxy.url));
        Some(Running { logins: logins.unwrap_or_default(), proxy })
    };
    let mut all = Running::default();
    for Running { logins, proxy } in
        join_all(members.into_iter().map(|(name, _)| of_member(name))).await.into_iter().flatten()
    {
        all.logins.extend(logins);
        all.proxy = proxy.or(all.proxy);
    }
    all
}

fn fill(settings: &mut Settings, secrets: &mut Secrets, loaded: &Loaded, running: &Running) -> Vec<Finding> {
    let Loaded { spec, origins } = loaded;
    let mut findings = Vec::new();
    for (name, registry) in &mut settings.images.registries {
        let written = spec.images.registries.as_ref().and_then(|all| all.get(name)).cloned().unwrap_or_default();
        let place = origins.describe(&format!("images.registries.{name}"));
        if let Some(path) = written.ca_file.filter(|path| !path.is_empty()) {
            match authorities(&path) {
                Ok(pem) => registry.ca = Some(pem),
                Err(why) => findings.push(Code::InvalidRegistry.error(
                    format!("the `caFile` of {place}, {path}, {why}"),
                    "name a PEM file with the CA's certificate",
                )),
            }
        }
        let (file, variable) = (written.password_file, written.password_env);
        match &registry.username {
            Some(user) => {
                let kept = running.logins.get(server_of(name)).filter(|(known, _)| known == user);
                let password = password(&place, file, variable, kept.map(|(_, it)| it), &mut findings);
                secrets.registries.extend(password.map(|password| (name.clone(), password)));
            }
            None if file.is_some() || variable.is_some() => {
                findings
                    .push(Code::InvalidRegistry.error(format!("{place} has a password and no user"), "set `username`"));
            }
            None => {}
        }
    }
    if settings.proxy.as_ref().is_some_and(|proxy| proxy.needs_password()) && secrets.proxy.is_none() {
        let (file, variable) = (spec.proxy.password_file.clone(), spec.proxy.password_env.clone());
        secrets.proxy = password(&origins.describe("proxy.url"), file, variable, running.proxy.as_ref(), &mut findings);
    }
    findings
}

pub fn password(
    place: &str,
    file: Option<String>,
    variable: Option<String>,
    kept: Option<&Secret>,
    findings: &mut Vec<Finding>,
) -> Option<Secret> {
    let (text, absent) = match (file, variable) {
        (Some(path), _) => {
            (read(&path).map_err(|why| format!("its `passwordFile` {why}")), "its `passwordFile` does not exist")
        }
        // The name is not shown: it is the password itself, if someone has misread the field.
        (_, Some(name)) => (Ok(std::env::var(name).ok()), "the variable that its `passwordEnv` names is not set"),
        (None, None) if kept.is_some() => return kept.cloned(),
        (None, None) => (Ok(None), "it has neither `passwordFile` nor `passwordEnv`"),
    };
    let without_blank_lines =
        |text: String| Vec::from_iter(text.split(['\r', '\n']).filter(|line| !line.trim().is_empty())).join("\n");
    let line = text.map(|text| text.map(without_blank_lines));
    let unusable = |why: &str| {
        let message = format!("the password for {place} cannot be used: {why}");
        Code::PasswordInvalid.error(message, "give the password alone, on one line")
    };
    findings.push(match line {
        Ok(Some(line)) if line.is_empty() => unusable("it is empty"),
        Ok(Some(line)) if line.contains(|it: char| it.is_control() && it != '\t') => unusable("it has several lines"),
        Ok(Some(line)) => return Some(Secret::new(line)),
        Err(why) => unusable(&why),
        Ok(None) if kept.is_some() => Code::PasswordMissing.warning(
            format!("the hosts keep the password that they have for {place}: {absent}"),
            "supply it to change the password",
        ),
        Ok(None) => Code::PasswordMissing.error(
            format!("there is no password for {place}: {absent}"),
            "put it in a file that `passwordFile` names, or in a variable that `passwordEnv` names",
        ),
    });
    kept.cloned()
}

/// The text without a byte order mark; `None` if there is no such file.
fn read(path: &str) -> Result<Option<String>, String> {
    match bounded::read_text(path, MAX_FILE_KIB << 10) {
        Ok(text) if text.len() > MAX_FILE_KIB << 10 => Err(format!("is over {MAX_FILE_KIB} KiB")),
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("cannot be read: {error}")),
    }
}

/// Only the file's certificates, so that a key beside them reaches no host and no diff.
pub fn authorities(path: &str) -> Result<String, String> {
    let blocks = pem::parse_many(read(path)?.ok_or("does not exist")?).map_err(|_| "is not PEM")?;
    let certificates: Vec<_> = blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE").collect();
    if certificates.is_empty()
        || certificates.iter().any(|it| x509_parser::parse_x509_certificate(it.contents()).is_err())
    {
        return Err("holds no certificate, or a damaged one".to_owned());
    }
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Ok(certificates.iter().map(|certificate| pem::encode_config(certificate, config)).collect())
}

/// Has each host ask for the images that `plan` would have it pull.
pub async fn prove_pulls(fleet: &Fleet, inputs: &Inputs<'_>, plan: &Plan, origins: &Origins) -> Vec<Finding> {
    let asked = futures::stream::iter(pulls::of(inputs, plan))
        .map(|(host, request)| async move { (fleet.call(&host, request.clone()).await, host, request) });
    let (mut attempts, mut untested) = (Vec::new(), BTreeMap::new());
    for (answers, host, request) in asked.buffered(PROBES_AT_ONCE).collect::<Vec<_>>().await {
        match answers {
            Ok(answers) => attempts.push(Attempt { host, request, answers }),
            Err(error) => drop(untested.insert(host, error.to_string())),
        }
    }
    let untested = untested.into_iter().map(|(host, why)| {
        let message = format!("whether {host} can pull its images could not be tested");
        Code::ProbeIncomplete.warning(message, "run `quorate check` again").on(&host).detail(why)
    });
    registries::findings(&attempts, origins).into_iter().chain(untested).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(registry: &str, running: &Running) -> (Option<String>, Vec<(&'static str, bool)>) {
        let text = format!(
            "{{apiVersion: quorate/v1, name: a, hosts: [{{name: a, roles: [etcd]}}], images: {{registries: {{r.test: {registry}}}}}}}"
        );
        let loaded = quorate_model::spec::parse("c.yaml", text.as_bytes()).unwrap();
        let mut settings = settings::resolve(&loaded.spec, None);
        let mut secrets = Secrets::default();
        let findings = fill(&mut settings, &mut secrets, &loaded, running);
        assert!(!format!("{findings:?}").contains("hunter2"));
        let password = secrets.registries.get("r.test").map(|it| it.expose().to_owned());
        (password, findings.iter().map(|finding| (finding.code.as_str(), finding.is_error())).collect())
    }

    #[test]
    fn a_password_comes_from_its_file_or_stays_as_it_runs() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("password");
        let from_file = format!("{{username: me, passwordFile: '{}'}}", path.display());
        let blank = Running::default();
        let running = Running { logins: [("r.test".into(), ("me".into(), Secret::new("old")))].into(), proxy: None };

        assert_eq!(filled(&from_file, &blank), (None, vec![("password-missing", true)]));
        assert_eq!(filled(&from_file, &running), (Some("old".into()), vec![("password-missing", false)]));
        assert_eq!(filled("{username: me}", &running), (Some("old".into()), vec![]));
        assert_eq!(filled("{username: other}", &running), (None, vec![("password-missing", true)]));
        std::fs::write(&path, "\u{feff} hunter2 \r\n  \r\n").unwrap();
        assert_eq!(filled(&from_file, &running), (Some(" hunter2 ".into()), vec![]));
        for bad in ["", "hunter2\nmore", &"hunter2".repeat(40_000)] {
            std::fs::write(&path, bad).unwrap();
            assert_eq!(filled(&from_file, &blank).1, [("password-invalid", true)]);
        }
        assert_eq!(filled(&format!("{{caFile: '{}'}}", path.display()), &blank).1, [("invalid-registry", true)]);
    }
}
