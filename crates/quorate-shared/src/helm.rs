//! One run of Helm, in a private folder that goes with it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use quorate_model::base::Secret;
use quorate_model::cluster::Source;
use quorate_model::spec::chart::Chart;
use serde_json::json;

use crate::command;

pub struct Run {
    /// Helm's working folder and home.
    pub folder: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, Secret>,
}

impl Drop for Run {
    fn drop(&mut self) {
        // The next run of this name, or a reset, removes what stays.
        fs::remove_dir_all(&self.folder).ok();
    }
}

impl Run {
    pub fn new(scratch: &Path, name: &str, args: &[&str]) -> Result<Self> {
        let folder = below(scratch, name)?;
        fs::remove_dir_all(&folder).ok();
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Self { folder, args: args.iter().map(|&word| word.to_owned()).collect(), env: BTreeMap::new() })
    }

    /// Ends the arguments with the release's name, if there is one, and the chart.
    pub fn on_chart(&mut self, release: Option<&str>, chart: Chart, server: Option<&Source>) -> Result<()> {
        if let Some(server) = server {
            self.args.extend(reach(server, &self.folder, &mut self.env)?.into_iter().map(str::to_owned));
        }
        let chart = match chart {
            Chart::Published(chart) => {
                self.args.push(format!("--version={}", chart.version));
                self.args.extend(chart.repository.map(|url| format!("--repo={url}")));
                chart.reference
            }
            Chart::Archive(bytes) => write(&self.folder, "chart.tgz", &bytes).map(|()| "./chart.tgz".to_owned())?,
            Chart::Files(files) => {
                files.iter().try_for_each(|(path, bytes)| write(&self.folder.join("chart"), path, bytes))?;
                "./chart".to_owned()
            }
        };
        self.args.extend(["--"].into_iter().chain(release).map(str::to_owned).chain([chart]));
        Ok(())
    }

    /// What Helm printed, or its error. Both may quote values.
    pub async fn output(&self, program: &Path, input: &str) -> Result<Result<Secret, Secret>> {
        let mut helm = command::new(&program.to_string_lossy());
        helm.envs(self.env.iter().map(|(name, value)| (name, value.expose())));
        helm.args(&self.args).current_dir(&self.folder).env("HOME", &self.folder);
        let output = command::feed(helm.stdin(Stdio::piped()).spawn().context("cannot run helm")?, input).await?;
        if output.status.success() {
            return Ok(Ok(Secret::new(String::from_utf8_lossy(&output.stdout))));
        }
        let said = String::from_utf8_lossy(&output.stderr);
        // Warnings come first.
        let error = said.strip_prefix("Error: ").or(said.split_once("\nError: ").map(|(_, error)| error));
        let error = error.map_or_else(|| format!("{} {said}", output.status), str::to_owned);
        Ok(Err(Secret::new(error.trim())))
    }
}

/// Gives Helm a server's CA and its login for OCI charts, in the run's folder. Returns the flags for the rest.
fn reach(server: &Source, folder: &Path, env: &mut BTreeMap<String, Secret>) -> Result<Vec<&'static str>> {
    let mut give = |variable: &str, value: &str, file: &str, text: &str| {
        env.insert(variable.to_owned(), Secret::new(folder.join(value).to_string_lossy()));
        write(folder, file, &Secret::new(STANDARD.encode(text)))
    };
    if let Some(ca) = &server.ca {
        // Unlike `--ca-file`, this adds to the host's bundle, which a redirect to the chart's storage may need.
        give("SSL_CERT_DIR", "trusted", "trusted/ca.crt", ca)?;
    }
    if let Some((user, password)) = &server.login {
        let name = if server.name == "docker.io" { "https://index.docker.io/v1/" } else { &server.name };
        let logins = json!({"auths": {name: {"auth": STANDARD.encode(format!("{user}:{}", password.expose()))}}});
        give("HELM_REGISTRY_CONFIG", "logins.json", "logins.json", &logins.to_string())?;
    }
    let flags =
        [(server.skip_verify, "--insecure-skip-tls-verify"), (server.url.starts_with("http://"), "--plain-http")];
    Ok(flags.into_iter().filter_map(|(is_on, flag)| is_on.then_some(flag)).collect())
}

fn below(folder: &Path, relative: &str) -> Result<PathBuf> {
    let is_plain = Path::new(relative).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_plain && !relative.is_empty(), "{relative:?} is not a plain relative path");
    Ok(folder.join(relative))
}

fn write(folder: &Path, relative: &str, base64: &Secret) -> Result<()> {
    let path = below(folder, relative)?;
    let bytes = STANDARD.decode(base64.expose()).ok().context("the chart arrived damaged")?;
    let written = path.parent().map(fs::create_dir_all).transpose().and_then(|_| fs::write(&path, bytes));
    written.with_context(|| format!("cannot write {}", path.display()))
}
