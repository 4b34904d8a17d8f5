//! Finds the objects of settled add-ons that were deleted or edited.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use quorate_model::base::Secret;
use quorate_model::base::json::{items, text};
use quorate_model::cluster::addons::Release;
use quorate_model::observed::releases::{Drifted, Observed, State};
use quorate_model::rpc::kube::Verb;
use quorate_planner::plan::addon_losses::ObjectName;
use quorate_planner::plan::drift;
use serde_json::Value;

use super::losses::{AT_ONCE, root, stored_objects};
use crate::remote::api::Api;

pub async fn of(api: &Api, releases: &[Release], observed: &Observed) -> Result<BTreeMap<String, Vec<Drifted>>> {
    let mut objects = Vec::new();
    for release in
        releases.iter().filter(|release| release.chart.is_some() && matches!(observed.state(release), State::Settled))
    {
        let stored = stored_objects(api, release, observed).await?.into_iter();
        objects.extend(stored.filter_map(|(name, object)| Some((release, name, drift::wanted(object, release)?))));
    }
    if objects.is_empty() {
        return Ok(BTreeMap::new());
    }
    let roots = BTreeSet::from_iter(objects.iter().map(|(.., object)| root(text(&object["apiVersion"]))));
    let kinds: BTreeMap<String, Value> = api.try_get_all(&Vec::from_iter(roots)).await?;
    let scalers: Vec<Value> = api.try_list(Verb::Get, "/apis/autoscaling/v2/horizontalpodautoscalers").await?;
    let judge = async |(release, name, mut object): (&Release, ObjectName, Value)| {
        let scales = |own: &Value| {
            own["metadata"]["namespace"] == name.namespace && own["spec"]["scaleTargetRef"]["name"] == name.name
        };
        object
            .get_mut("spec")
            .and_then(Value::as_object_mut)
            .filter(|_| scalers.iter().any(scales))
            .map(|spec| spec.remove("replicas"));
        anyhow::Ok(look_at(api, &kinds, &name, &object).await?.map(|drifted| (release.name.clone(), drifted)))
    };
    let found: Vec<_> = stream::iter(objects).map(judge).buffered(AT_ONCE).try_collect().await?;
    let mut drifted = BTreeMap::<_, Vec<_>>::new();
    found.into_iter().flatten().for_each(|(release, object)| drifted.entry(release).or_default().push(object));
    // The others may need these.
    drifted.values_mut().for_each(|all| all.sort_by_key(|own| own.collection.contains("/namespaces/")));
    Ok(drifted)
}

async fn look_at(
    api: &Api,
    kinds: &BTreeMap<String, Value>,
    name: &ObjectName,
    wanted: &Value,
) -> Result<Option<Drifted>> {
    let root = root(text(&wanted["apiVersion"]));
    let is_its = |kind: &&Value| kind["kind"] == name.kind && !text(&kind["name"]).contains('/');
    let Some(kind) = kinds.get(&root).and_then(|all| items(&all["resources"]).iter().find(is_its)) else {
        return Ok(None);
    };
    let namespace = if kind["namespaced"] == true { format!("/namespaces/{}", name.namespace) } else { String::new() };
    let collection = format!("{root}{namespace}/{}", text(&kind["name"]));
    let path = format!("{collection}/{}", name.name);
    let fate = match api.try_get::<Value>(&path).await? {
        None => "deleted",
        // A definition is large, and its operator may keep it up to date.
        Some(live) if name.is_definition() || !drift::differs(wanted, &live, wanted) => return Ok(None),
        Some(live) => {
            let tried = api.try_send(Verb::MergePatch(wanted.clone()), &format!("{path}?dryRun=All")).await?;
            if tried.status != 200 || !drift::differs(wanted, &live, &tried.body) {
                return Ok(None);
            }
            "edited"
        }
    };
    Ok(Some(Drifted {
        title: format!("{name} ({fate})"),
        collection,
        name: name.name.clone(),
        wanted: Secret::new(wanted.to_string()),
    }))
}
