//! Runs Helm against this host's own API server.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use quorate_model::base::{Program, STATE_DIR, Secret};
use quorate_model::rpc::{HelmOutcome, InstallRelease, RenderRelease, UninstallRelease};
use quorate_shared::command;
use quorate_shared::helm::Run;
use serde_json::Value;

use crate::handlers::router::Router;
use crate::host::kube;
use crate::sys::state::HostState;

pub fn routes(router: &mut Router) {
    router.add(|state, request: InstallRelease| async move {
        state.require_lock()?;
        Helm::of(&state).install(request).await
    });
    router.add(|state, request: UninstallRelease| async move {
        state.require_lock()?;
        Helm::of(&state).uninstall(request).await
    });
    router.add(|state, RenderRelease(request)| async move { Helm::of(&state).render(request).await });
}

pub struct Helm {
    pub program: PathBuf,
    pub kubeconfig: PathBuf,
    /// Dialled in place of the kubeconfig's server, which on an adopted cluster is the endpoint.
    pub server: SocketAddr,
    /// Where each run gets a folder that only root can read, for its chart and Helm's caches.
    pub scratch: PathBuf,
}

impl Helm {
    fn of(state: &HostState) -> Self {
        Self {
            program: state.path(&Program::Helm.host_path()),
            kubeconfig: state.path(kube::admin_config(state)),
            server: kube::own_server(state),
            scratch: state.path(STATE_DIR).join("helm"),
        }
    }

    pub async fn install(&self, request: InstallRelease) -> Result<HelmOutcome> {
        let folder = request.name.clone();
        self.upgrade(request, &folder, &[]).await.map(outcome)
    }

    async fn render(&self, request: InstallRelease) -> Result<Said> {
        // It runs without the lock, perhaps beside another run.
        let folder = format!("{}.{}", request.name, std::process::id());
        let manifest = |release: Secret| {
            let release: Value =
                serde_json::from_str(release.expose()).map_err(|_| Secret::new("it printed no release"))?;
            Ok(Secret::new(release["manifest"].as_str().unwrap_or_default()))
        };
        Ok(self.upgrade(request, &folder, &["--dry-run=server", "--output=json"]).await?.and_then(manifest))
    }

    async fn upgrade(&self, request: InstallRelease, folder: &str, flags: &[&str]) -> Result<Said> {
        let InstallRelease { name, namespace, chart, values, labels, env, server, takes_over } = request;
        let args = [&["upgrade", "--install", "--reset-values", "--values=-"], flags].concat();
        let mut run = Run::new(&self.scratch, folder, &args)?;
        let labels: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        run.args.extend([format!("--namespace={namespace}"), format!("--labels={}", labels.join(","))]);
        run.env = env;
        run.args.extend(takes_over.then(|| "--take-ownership".to_owned()));
        let version = command::run(&self.program.to_string_lossy(), &["version", "--short"]).await?;
        if !version.starts_with("v3.") {
            // Operators fill in fields of the objects that their charts make, over which a server-side apply stops.
            run.args.push("--server-side=false".to_owned());
        }
        run.on_chart(Some(&name), chart, server.as_ref())?;
        self.finish(run, values.expose()).await
    }

    pub async fn uninstall(&self, UninstallRelease { name, namespace }: UninstallRelease) -> Result<HelmOutcome> {
        let args = ["uninstall", "--ignore-not-found", &format!("--namespace={namespace}"), "--", &name];
        self.finish(Run::new(&self.scratch, &name, &args)?, "").await.map(outcome)
    }

    async fn finish(&self, mut run: Run, input: &str) -> Result<Said> {
        let target = [
            ("KUBECONFIG", self.kubeconfig.display().to_string()),
            ("HELM_KUBEAPISERVER", format!("https://{}", self.server)),
            ("HELM_KUBETLS_SERVER_NAME", kube::SERVICE_NAME.to_owned()),
        ];
        run.env.extend(target.map(|(name, value)| (name.to_owned(), Secret::new(value))));
        run.output(&self.program, input).await
    }
}

/// What Helm printed, or its error.
type Said = Result<Secret, Secret>;

fn outcome(said: Said) -> HelmOutcome {
    said.map_or_else(HelmOutcome::Failed, |_notes| HelmOutcome::Done)
}
