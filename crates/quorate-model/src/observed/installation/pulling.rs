//! How an installed containerd pulls: its mirrors, CAs, logins and proxy, without any password.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use toml::Value;

use super::Disk;
use crate::base::{authority, is_name, server_of, split_password};
use crate::cluster::{Proxy, ProxyVariables, REGISTRIES_DIR, Registry, is_exclusion, mirror_url};
use crate::observed::containerd::{entries, is_on, logins, parse, registry_tables, texts};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pulling {
    pub registries: BTreeMap<String, Registry>,
    pub proxy: Option<Proxy>,
    /// It would see a file that Quorate adds for a registry.
    pub reads_registries_dir: bool,
    /// The paths in the registries' folders.
    pub files: BTreeSet<String>,
    /// Settings that the cluster file has no field for.
    pub lost: Vec<String>,
}

impl Pulling {
    pub(super) fn read(disk: &dyn Disk, config: &str, environment: &BTreeMap<String, String>) -> Self {
        let parsed = parse(config);
        let folders = registry_tables(&parsed).find_map(|table| texts(table, "config_path").next()).unwrap_or_default();
        let reads_registries_dir = folders.split(':').any(|folder| folder == REGISTRIES_DIR);
        let mut found = Self { reads_registries_dir, proxy: proxy(environment), ..Self::default() };
        for folder in folders.split(':').filter(|folder| !folder.is_empty()) {
            for name in disk.list(folder) {
                found.read_folder(disk, &format!("{folder}/{name}"), &name);
            }
        }
        // The form before containerd 1.5, which it still reads.
        for table in registry_tables(&parsed) {
            for (name, mirror) in entries(table, "mirrors") {
                texts(mirror, "endpoint").for_each(|url| found.add_source(name, url));
            }
            for (server, tls) in entries(table, "configs").filter_map(|(server, own)| Some((server, own.get("tls")?))) {
                found.add_trust(
                    disk,
                    server,
                    texts(tls, "ca_file").next().map(str::to_owned),
                    is_on(tls, "insecure_skip_verify"),
                );
            }
        }
        for (server, (user, _)) in logins(config) {
            found.entry(&server).username = Some(user);
        }
        let odd = found.registries.keys().filter(|name| !is_name(name));
        found.lost.extend(odd.map(|name| format!("the settings for {name}")));
        found.registries.retain(|name, registry| is_name(name) && *registry != Registry::default());
        found
    }

    fn entry(&mut self, server: &str) -> &mut Registry {
        let name = if server == server_of("docker.io") { "docker.io" } else { server };
        self.registries.entry(name.to_owned()).or_default()
    }

    fn read_folder(&mut self, disk: &dyn Disk, folder: &str, name: &str) {
        self.files.extend(disk.list(folder).iter().map(|file| format!("{folder}/{file}")));
        let Some(hosts) = disk.read(&format!("{folder}/hosts.toml")) else {
            // As Docker has it: every `.crt` is a CA.
            let ca = disk.list(folder).into_iter().find(|file| file.ends_with(".crt"));
            return self.add_trust(disk, name, ca.map(|file| format!("{folder}/{file}")), false);
        };
        let Ok(top) = hosts.parse().map(Value::Table) else {
            return self.lost.push(format!("{folder}/hosts.toml, which is not valid TOML"));
        };
        let server = texts(&top, "server").next().unwrap_or(server_of(name));
        let mut has_more = false;
        for (url, table) in entries(&top, "host").map(|(url, table)| (url.as_str(), table)).chain([(server, &top)]) {
            let url = if url.contains("://") { url.to_owned() } else { format!("https://{url}") };
            self.add_source(name, &url);
            let ca = texts(table, "ca")
                .next()
                .map(|path| if path.starts_with('/') { path.to_owned() } else { format!("{folder}/{path}") });
            self.add_trust(disk, &authority(&url).unwrap_or_default(), ca, is_on(table, "skip_verify"));
            has_more |= table.get("header").or(table.get("client")).is_some();
        }
        self.lost.extend(has_more.then(|| format!("the headers or client certificate for {name}")));
    }

    fn add_source(&mut self, registry: &str, url: &str) {
        let (url, entry) = (mirror_url(url), self.entry(registry));
        match authority(&url) {
            Some(server) if server == server_of(registry) || server == registry => {
                entry.plain_http |= url.starts_with("http://");
            }
            Some(_) if url.contains('@') => self.lost.push(format!("a mirror of {registry} with a login in its URL")),
            Some(_) if !entry.mirrors.contains(&url) => entry.mirrors.push(url),
            _ => {}
        }
    }

    fn add_trust(&mut self, disk: &dyn Disk, server: &str, ca_path: Option<String>, skip_verify: bool) {
        let ca = ca_path.and_then(|path| disk.read(&path)).map(|pem| certificates(&pem)).filter(|pem| !pem.is_empty());
        if ca.is_some() || skip_verify {
            let entry = self.entry(server);
            entry.ca = entry.ca.take().or(ca);
            entry.skip_verify |= skip_verify;
        }
    }
}

/// Without any key that the file holds too.
fn certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    pem.split(BEGIN).skip(1).filter_map(|rest| Some(format!("{BEGIN}{}{END}\n", rest.split_once(END)?.0))).collect()
}

fn proxy(environment: &BTreeMap<String, String>) -> Option<Proxy> {
    let assignments: Vec<String> = environment.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let variables = ProxyVariables::parse(assignments.iter().map(String::as_str));
    let url = split_password(variables.https.as_ref().or(variables.http.as_ref())?.expose()).0;
    let entries = variables.no_proxy.split(',').map(|entry| entry.trim().to_ascii_lowercase());
    let no_proxy = entries.filter(|entry| is_exclusion(entry)).collect();
    Some(Proxy { url: if url.contains("://") { url } else { format!("http://{url}") }, no_proxy })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CONFIG: &str = r#"
[plugins."io.containerd.grpc.v1.cri".registry]
  config_path = "/etc/containerd/certs.d"
  [plugins."io.containerd.grpc.v1.cri".registry.configs."m.test:5000".auth]
    password = "hunter2"
    username = "me"
"#;
    const HUB: &str = r#"server = "https://docker.io"
[host."https://m.test:5000"] # ours
  capabilities = ["pull","resolve"]
  skip_verify = true
  ca = [
    "/etc/ca.pem",
  ]
[host."https://registry-1.docker.io"]
  skip_verify = false
"#;
    const CA: &str = "-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n";

    struct Kubespray;

    impl Disk for Kubespray {
        fn read(&self, path: &str) -> Option<String> {
            Some(match path.trim_start_matches(REGISTRIES_DIR) {
                "/docker.io/hosts.toml" => HUB.to_owned(),
                "/r.test/hosts.toml" => {
                    "[host.\"http://r.test\"]\n[host.\"http://r.test\".header]\nA = [\"hunter2\"]".into()
                }
                "/etc/ca.pem" => format!("{CA}-----BEGIN PRIVATE KEY-----\nhunter2\n"),
                _ => return None,
            })
        }

        fn exists(&self, path: &str) -> bool {
            self.read(path).is_some()
        }

        fn list(&self, folder: &str) -> Vec<String> {
            if folder == REGISTRIES_DIR { vec!["docker.io".into(), "r.test".into()] } else { vec!["hosts.toml".into()] }
        }

        fn resolve(&self, path: &str) -> String {
            path.to_owned()
        }

        fn version_text(&self, _: &str) -> Option<String> {
            None
        }
    }

    #[test]
    fn kubesprays_files_give_everything_but_secrets() {
        let environment = [("HTTPS_PROXY", "http://me:hunter2@p.test:3128/"), ("NO_PROXY", "n1,,10.0.0.0/8")];
        let found = Pulling::read(&Kubespray, CONFIG, &environment.map(|(a, b)| (a.to_owned(), b.to_owned())).into());
        let expected = json!({
            "registries": {
                "docker.io": {"mirrors": ["https://m.test:5000"]},
                "m.test:5000": {"ca": CA, "skipVerify": true, "username": "me"},
                "r.test": {"plainHttp": true},
            },
            "proxy": {"url": "http://me@p.test:3128", "noProxy": ["n1", "10.0.0.0/8"]},
            "reads_registries_dir": true,
            "files": ["/etc/containerd/certs.d/docker.io/hosts.toml", "/etc/containerd/certs.d/r.test/hosts.toml"],
            "lost": ["the headers or client certificate for r.test"],
        });
        assert_eq!(json!(found), expected);
    }
}
