//! Reduces files and objects to short statements that can be compared. It shares no reading code with the product.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use x509_parser::prelude::{GeneralName, parse_x509_pem};
use x509_parser::public_key::PublicKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Kubeadm,
    Quorate,
}

/// Who alone has it, where, and what.
pub type Differences = BTreeSet<(Side, String, String)>;

/// What is true of each place: a file, a program or an object.
#[derive(Default)]
pub struct Statements(BTreeMap<String, BTreeSet<String>>);

/// A place that only one side has is a single difference, `present`.
pub fn differences(kubeadm: &Statements, quorate: &Statements) -> Differences {
    let mut all = Differences::new();
    for (side, own, other) in [(Side::Kubeadm, kubeadm, quorate), (Side::Quorate, quorate, kubeadm)] {
        for (place, items) in &own.0 {
            let only = other.0.get(place).map_or_else(|| ["present".to_owned()].into(), |theirs| items - theirs);
            all.extend(only.into_iter().map(|item| (side, place.clone(), item)));
        }
    }
    all
}

pub fn files_below(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        files.extend(if path.is_dir() { files_below(&path)? } else { vec![path] });
    }
    Ok(files)
}

impl Statements {
    pub fn len(&self) -> usize {
        self.0.values().map(BTreeSet::len).sum()
    }

    fn add(&mut self, place: &str, items: impl IntoIterator<Item = String>) {
        self.0.entry(place.to_owned()).or_default().extend(items);
    }

    /// Notes the mode of each file with one of the extensions, and gives its name and contents.
    fn add_files(&mut self, folder: &Path, extensions: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
        let mut files = Vec::new();
        for path in files_below(folder)? {
            if extensions.iter().any(|&wanted| path.extension() == Some(wanted.as_ref())) {
                let name = path.strip_prefix(folder)?.display().to_string();
                self.add(&name, [format!("mode {:o}", path.metadata()?.permissions().mode() & 0o777)]);
                files.push((name, fs::read(&path)?));
            }
        }
        Ok(files)
    }

    pub fn add_keys(&mut self, folder: &Path) -> Result<()> {
        self.add_files(folder, &["key", "pub"])?;
        for (name, pem) in self.add_files(folder, &["crt"])? {
            self.add(&name, certificate(&pem)?);
        }
        Ok(())
    }

    /// Paths inside the kubeconfigs are looked up below `root`.
    pub fn add_kubeconfigs(&mut self, folder: &Path, root: &Path) -> Result<()> {
        for (name, bytes) in self.add_files(folder, &["conf"])? {
            let config: Value = serde_saphyr::from_slice(&bytes)?;
            let (cluster, user) = (&config["clusters"][0], &config["users"][0]);
            let mut load = |entry: &Value, field: &str| -> Result<Vec<u8>> {
                let path = entry[field].as_str();
                self.add(&name, [format!("{} {field}", if path.is_some() { "linked" } else { "embedded" })]);
                Ok(match path {
                    Some(path) => fs::read(root.join(path.trim_start_matches('/')))?,
                    None => BASE64_STANDARD.decode(text(&entry[format!("{field}-data")]))?,
                })
            };
            let authority = load(&cluster["cluster"], "certificate-authority")?;
            let leaf = load(&user["user"], "client-certificate")?;
            self.add(&name, certificate(&leaf)?);
            let items = [
                format!("trusts {}", parse_x509_pem(&authority)?.1.parse_x509()?.subject()),
                format!("server {}", text(&cluster["cluster"]["server"])),
                format!("cluster {}", text(&cluster["name"])),
                format!("user {}", text(&user["name"])),
                format!("context {}", text(&config["current-context"])),
            ];
            self.add(&name, items);
        }
        Ok(())
    }

    pub fn add_manifest(&mut self, yaml: &str) -> Result<()> {
        let pod: Value = serde_saphyr::from_str(yaml)?;
        let container = &pod["spec"]["containers"][0];
        self.add_flags(text(&container["name"]), list(&container["command"]).map(text));
        Ok(())
    }

    pub fn add_flags<'a>(&mut self, program: &str, words: impl Iterator<Item = &'a str>) {
        self.add(program, words.filter(|word| word.starts_with("--")).map(str::to_owned));
    }

    /// Notes that an object exists, all that it grants, and the settings that a joining node reads from it.
    pub fn add_object(&mut self, object: &Value) -> Result<()> {
        let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
        let place = match kind {
            // Its name is random.
            "Secret" => format!("Secret {}", text(&object["type"])),
            _ => format!("{kind} {}", text(&metadata["name"])),
        };
        self.add(&place, [format!("namespace {}", text(&metadata["namespace"]))]);
        self.add(&place, list(&object["rules"]).map(|rule| format!("rule {}", leaves("", rule).join(" "))));
        self.add(&place, leaves("roleRef", &object["roleRef"]));
        let subject = |one: &Value| ["kind", "namespace", "name"].map(|field| text(&one[field])).join(" ");
        self.add(&place, list(&object["subjects"]).map(subject));
        if let Some(kubelet) = object["data"]["kubelet"].as_str() {
            self.add(&place, leaves("", &serde_saphyr::from_str(kubelet)?));
        }
        if let Some(kubeconfig) = object["data"]["kubeconfig"].as_str() {
            let entry = &serde_saphyr::from_str::<Value>(kubeconfig)?["clusters"][0];
            self.add(&place, [format!("server {} named {}", entry["cluster"]["server"], entry["name"])]);
        }
        Ok(())
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// `path=value` for each value, but not for the zeros with which kubeadm writes "unset".
fn leaves(path: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(map) => map.iter().flat_map(|(key, inner)| leaves(&format!("{path}.{key}"), inner)).collect(),
        _ if ["null", "0", "\"\"", "\"0\"", "\"0s\""].contains(&value.to_string().as_str()) => Vec::new(),
        _ => vec![format!("{path}={value}")],
    }
}

fn certificate(pem: &[u8]) -> Result<Vec<String>> {
    let block = parse_x509_pem(pem)?.1;
    let certificate = block.parse_x509()?;
    let validity = certificate.validity();
    let key = match certificate.public_key().parsed()? {
        PublicKey::RSA(key) => format!("RSA-{}", key.key_size()),
        PublicKey::EC(point) => format!("P-{}", point.key_size()),
        _ => "of another kind".to_owned(),
    };
    let mut items = vec![
        format!("subject {}", certificate.subject()),
        format!("issuer {}", certificate.issuer()),
        format!("key {key}"),
        format!("signature {}", certificate.signature_algorithm.algorithm),
        format!("lifetime {} days", (validity.not_after.timestamp() - validity.not_before.timestamp()) / 86_400),
        format!("CA {}", certificate.is_ca()),
        format!("usage {}", certificate.key_usage()?.context("no key usage")?.value),
    ];
    items.extend(certificate.extended_key_usage()?.map(|usage| format!("{:?}", usage.value)));
    for name in certificate.subject_alternative_name()?.iter().flat_map(|names| &names.value.general_names) {
        items.push(match *name {
            GeneralName::DNSName(name) => format!("name {name}"),
            GeneralName::IPAddress(&[a, b, c, d]) => format!("address {}", IpAddr::from([a, b, c, d])),
            GeneralName::IPAddress(bytes) => format!("address {}", IpAddr::from(<[u8; 16]>::try_from(bytes)?)),
            ref other => format!("{other:?}"),
        });
    }
    Ok(items)
}
