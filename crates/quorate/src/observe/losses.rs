//! Finds out what a plan's drains and runs of Helm would delete.

use quorate_model::observed::releases::Observed;
use quorate_planner::plan::addon_losses::is_kept;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use futures::{StreamExt, TryStreamExt, stream};
use quorate_model::base::json::{items, text};
use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::cluster::Cluster;
use quorate_model::cluster::addons::Release;
use quorate_model::observed::{BUDGETS, Object, pods_on};
use quorate_model::rpc::RenderRelease;
use quorate_planner::plan::addon_losses::{Dropped, ObjectName, objects_in};
use quorate_planner::plan::{Action, Loss, Plan};
use serde_json::Value;

use super::Site;
use crate::artifacts::charts;
use crate::observe;
use crate::remote::api::Api;
use crate::ssh::Session;

pub(super) const AT_ONCE: usize = 16;
/// Unpacked. Helm keeps a release in a Secret of 1 MiB.
const LARGEST_RELEASE: u64 = 128 << 20;

/// Writes it on the steps. What cannot be seen now is a warning, since no step loses what its plan does not name.
pub async fn weigh(site: Site<'_>, artifacts: Option<&Path>, plan: &mut Plan) -> Vec<Finding> {
    let Site { fleet, cluster, observed } = site;
    if observed.nodes.is_none() {
        return Vec::new();
    }
    let unknown = |what: String, error: anyhow::Error| {
        let fix = "go on: a step that would lose data then stops, and the next plan names it";
        Code::LossesUnknown.warning(format!("it is unknown what {what} would delete"), fix).detail(format!("{error:#}"))
    };
    let api = observe::api(fleet, observed);
    let mut findings = drains(&api, plan).await.unwrap_or_else(|error| vec![unknown("the drains".to_owned(), error)]);
    for step in &mut plan.steps {
        let (Action::InstallAddon { release, .. } | Action::UninstallAddon(release), Some(host)) =
            (&step.action, &step.host)
        else {
            continue;
        };
        let preview = async { Preview { api: &api, helm: fleet.get(host)?, cluster, artifacts, release }.run().await };
        match preview.await {
            Ok(Outlook { objects, deletes, losses }) => {
                (step.objects, step.deletes, step.losses) = (objects, Vec::from_iter(deletes), losses)
            }
            Err(error) => findings.push(unknown(format!("the change to {}", release.name), error)),
        }
    }
    findings
}

async fn drains(api: &Api, plan: &mut Plan) -> Result<Vec<Finding>> {
    let of_node = async |name: NodeName| api.list(&pods_on(&name)).await.map(|pods| (name, pods));
    let pods: BTreeMap<_, _> =
        stream::iter(plan.drains().into_keys()).map(of_node).buffered(AT_ONCE).try_collect().await?;
    let budgets = if pods.is_empty() { Vec::new() } else { api.list(BUDGETS).await? };
    Ok(plan.weigh_drains(&pods, &budgets))
}

/// What Helm would delete as it makes a release what is wanted.
pub struct Preview<'a> {
    pub api: &'a Api,
    /// The control plane that runs Helm.
    pub helm: Session,
    pub cluster: &'a Cluster,
    pub artifacts: Option<&'a Path>,
    pub release: &'a Release,
}

#[derive(Default)]
pub struct Outlook {
    objects: Vec<String>,
    /// A count of all the objects that go.
    deletes: Option<String>,
    /// Those that hold data.
    pub losses: Vec<Loss>,
}

impl Preview<'_> {
    pub async fn run(&self) -> Result<Outlook> {
        let (api, (objects, mut dropped)) = (self.api, self.changes().await?);
        let Some(summary) = dropped.summary() else { return Ok(Outlook { objects, ..Outlook::default() }) };
        dropped.add_dependants("v1", "Namespace", &api.list_metadata("/api/v1/namespaces").await?);
        dropped.add_dependants("apps/v1", "StatefulSet", &api.list_metadata("/apis/apps/v1/statefulsets").await?);
        let mut losses = dropped.lost_claims(&api.list_metadata("/api/v1/persistentvolumeclaims").await?);
        for object in &dropped.0 {
            if object.is_volume()
                && api.get::<Object>(&format!("/api/v1/persistentvolumes/{}", object.name)).await?.is_some()
            {
                losses.push(Loss::Object { name: object.to_string(), with: String::new() });
            } else if object.is_namespace() || object.is_definition() {
                match self.inside(object).await {
                    Ok(inside) => losses.extend(dropped.lost_with(object, &inside)),
                    Err(error) => losses.push(Loss::Object {
                        name: object.to_string(),
                        with: format!(", with all that it holds, which cannot be counted ({error:#})"),
                    }),
                }
            }
        }
        Ok(Outlook { objects, deletes: Some(format!("{summary} of {}", self.release.name)), losses })
    }

    async fn changes(&self) -> Result<(Vec<String>, Dropped)> {
        let release = self.release;
        let read = |manifest: &str| objects_in(manifest, &release.namespace).context("its manifest is not valid YAML");
        let old =
            stored_objects(self.api, release, &observe::releases(self.api, std::slice::from_ref(release), &[]).await?)
                .await?;
        let new = match (release.plain_manifest(), &release.chart) {
            (Some(manifest), _) => read(&manifest)?,
            (None, Some(_)) if !old.is_empty() => {
                let request = charts::request(self.cluster, self.helm.name(), self.artifacts, release, 0)?;
                let rendered = self.helm.call(RenderRelease(request)).await?;
                read(rendered.map_err(|said| anyhow!("{}", release.quoted(said.expose())))?.expose())?
            }
            _ => BTreeMap::new(),
        };
        let dropped = Dropped(
            old.iter()
                .filter(|(name, object)| !new.contains_key(name) && !is_kept(object))
                .map(|(name, _)| name.clone())
                .collect(),
        );
        let changed = new.iter().filter(|(name, object)| old.get(name) != Some(object));
        let changed =
            changed.map(|(name, _)| format!("{} {name}", if old.contains_key(name) { "change" } else { "create" }));
        Ok((changed.chain(dropped.0.iter().map(|name| format!("delete {name}"))).collect(), dropped))
    }

    /// The metadata of all that a Namespace or a definition holds, by version and kind.
    async fn inside(&self, holder: &ObjectName) -> Result<Vec<(String, String, Vec<Object>)>> {
        let api = self.api;
        let get = async |path: &str| anyhow::Ok(api.try_get::<Value>(path).await?.unwrap_or_default());

        let mut lists = Vec::new();
        if holder.is_definition() {
            let spec = get(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{}", holder.name)).await?
                ["spec"]
                .take();
            if let Some(served) = items(&spec["versions"]).iter().find(|version| version["served"] == true) {
                let version = format!("{}/{}", text(&spec["group"]), text(&served["name"]));
                let path = format!("{}/{}", root(&version), text(&spec["names"]["plural"]));
                lists.push((version, text(&spec["names"]["kind"]).to_owned(), path));
            }
        } else {
            let groups = get("/apis").await?;
            let versions =
                items(&groups["groups"]).iter().map(|group| text(&group["preferredVersion"]["groupVersion"]));
            for version in versions.chain(["v1"]) {
                for kind in items(&get(&root(version)).await?["resources"]) {
                    let can = |verb: &str| items(&kind["verbs"]).iter().any(|own| own == verb);
                    if kind["namespaced"] == true && can("list") && can("delete") {
                        let path = format!("{}/namespaces/{}/{}", root(version), holder.name, text(&kind["name"]));
                        lists.push((version.to_owned(), text(&kind["kind"]).to_owned(), path));
                    }
                }
            }
        }
        let list = async |(version, kind, path): (String, String, String)| {
            Ok((version, kind, api.list_metadata(&path).await?))
        };
        stream::iter(lists).map(list).buffered(AT_ONCE).try_collect().await
    }
}

pub(super) fn root(version: &str) -> String {
    if version == "v1" { "/api/v1".to_owned() } else { format!("/apis/{version}") }
}

/// The objects that Helm has made for the release.
pub async fn stored_objects(api: &Api, release: &Release, observed: &Observed) -> Result<BTreeMap<ObjectName, Value>> {
    let mut objects = BTreeMap::new();
    for path in observed.current_revisions(release) {
        let Some(secret) = api.get(&path).await? else { continue };
        objects.extend(
            manifest_in(&secret)
                .and_then(|manifest| objects_in(&manifest, &release.namespace))
                .context("Helm's record of it cannot be read")?,
        );
    }
    Ok(objects)
}

/// Helm stores a release as gzipped JSON in base64, which the API encodes once more.
fn manifest_in(secret: &Value) -> Option<String> {
    let packed = BASE64_STANDARD.decode(BASE64_STANDARD.decode(secret["data"]["release"].as_str()?).ok()?).ok()?;
    let release: Value =
        serde_json::from_reader(std::io::BufReader::new(GzDecoder::new(&packed[..]).take(LARGEST_RELEASE))).ok()?;
    Some(text(&release["manifest"]).to_owned())
}
