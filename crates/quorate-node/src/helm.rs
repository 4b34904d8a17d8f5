//! Runs Helm against this host's own API server.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use quorate_core::layout::STATE_DIR;
use quorate_core::program::Program;
use quorate_core::registry::Source;
use quorate_core::rpc::helm::{Chart, HelmOutcome, InstallRelease, UninstallRelease};
use quorate_core::secret::Secret;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::command;
use crate::host::kube;
use crate::router::Router;
use crate::state::HostState;

pub fn routes(router: &mut Router) {
    router.add(|state, request: InstallRelease| async move { Helm::of(&state)?.install(request).await });
    router.add(|state, request: UninstallRelease| async move { Helm::of(&state)?.uninstall(request).await });
}

pub struct Helm {
    pub program: PathBuf,
    pub kubeconfig: PathBuf,
    /// Dialled in place of the kubeconfig's server, which on an adopted cluster is the endpoint.
    pub server: SocketAddr,
    /// Where each run gets a folder that only root can read, for its chart and Helm's caches.
    pub scratch: PathBuf,
}

/// Goes with the run, also one that is cancelled.
struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        // The next run of this release, or a reset, removes what stays.
        fs::remove_dir_all(&self.0).ok();
    }
}

impl Helm {
    fn of(state: &HostState) -> Result<Self> {
        state.require_lock()?;
        Ok(Self {
            program: state.path(&Program::Helm.host_path()),
            kubeconfig: state.path(kube::admin_config(state)),
            server: kube::own_server(state),
            scratch: state.path(STATE_DIR).join("helm"),
        })
    }

    pub async fn install(&self, request: InstallRelease) -> Result<HelmOutcome> {
        let InstallRelease { name, namespace, chart, values, labels, mut env, server } = request;
        let folder = self.folder(&name)?;
        let labels: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let mut args = ["upgrade", "--install", "--reset-values", "--values=-"].map(str::to_owned).to_vec();
        args.extend([format!("--namespace={namespace}"), format!("--labels={}", labels.join(","))]);
        let version = command::run(&self.program.to_string_lossy(), &["version", "--short"]).await?;
        if !version.starts_with("v3.") {
            // Operators fill in fields of the objects that their charts make, over which a server-side apply stops.
            args.push("--server-side=false".to_owned());
        }
        if let Some(server) = server {
            args.extend(reach(&server, &folder.0, &mut env)?.into_iter().map(str::to_owned));
        }
        let chart = match chart {
            Chart::Published(chart) => {
                args.push(format!("--version={}", chart.version));
                args.extend(chart.repository.map(|url| format!("--repo={url}")));
                chart.reference
            }
            Chart::Archive(bytes) => write(&folder.0, "chart.tgz", &bytes).map(|()| "./chart.tgz".to_owned())?,
            Chart::Files(files) => {
                files.iter().try_for_each(|(path, bytes)| write(&folder.0.join("chart"), path, bytes))?;
                "./chart".to_owned()
            }
        };
        args.extend(["--".to_owned(), name, chart]);
        self.run(&folder, &args, &env, values.expose()).await
    }

    pub async fn uninstall(&self, UninstallRelease { name, namespace }: UninstallRelease) -> Result<HelmOutcome> {
        let args =
            ["uninstall", "--ignore-not-found", &format!("--namespace={namespace}"), "--", &name].map(str::to_owned);
        self.run(&self.folder(&name)?, &args, &BTreeMap::new(), "").await
    }

    fn folder(&self, release: &str) -> Result<Folder> {
        let path = below(&self.scratch, release)?;
        fs::remove_dir_all(&path).ok();
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        made.with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Folder(path))
    }

    async fn run(
        &self,
        folder: &Folder,
        args: &[String],
        env: &BTreeMap<String, Secret>,
        input: &str,
    ) -> Result<HelmOutcome> {
        let mut helm = command::new(&self.program.to_string_lossy());
        helm.envs(env.iter().map(|(name, value)| (name, value.expose())));
        helm.args(args).current_dir(&folder.0).env("HOME", &folder.0).env("KUBECONFIG", &self.kubeconfig);
        helm.env("HELM_KUBEAPISERVER", format!("https://{}", self.server));
        helm.env("HELM_KUBETLS_SERVER_NAME", kube::SERVICE_NAME);
        // A chart's notes may print passwords.
        let mut child = helm.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().context("cannot run helm")?;
        let stdin = child.stdin.take();
        let feed = async move {
            // If Helm exits early, it explains itself better than the broken pipe does.
            if let Some(mut stdin) = stdin {
                stdin.write_all(input.as_bytes()).await.ok();
            }
        };
        let output = tokio::join!(feed, child.wait_with_output()).1?;
        if output.status.success() {
            return Ok(HelmOutcome::Done);
        }
        let said = String::from_utf8_lossy(&output.stderr);
        // Warnings come first.
        let error = said.strip_prefix("Error: ").or(said.split_once("\nError: ").map(|(_, error)| error));
        let error = error.map_or_else(|| format!("{} {said}", output.status), str::to_owned);
        Ok(HelmOutcome::Failed(Secret::new(error.trim())))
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
