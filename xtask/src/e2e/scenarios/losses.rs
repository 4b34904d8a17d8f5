//! Changes of add-ons that would delete data, and fields that are deleted from the file.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::N1;
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::world::World;
use crate::lab::write_file;
use crate::process::{Run, eventually};

/// More than one page of a list.
const CONFIG_MAPS: usize = 520;
const CHART: &str = "{{ if .Values.storage }}
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: {{ .Release.Name }}},
  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
{{ end }}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: {{ .Release.Name }}}}
";

pub fn addons(world: &mut World) -> Result<()> {
    let definition = |kind: &str| {
        let plural = format!("{}s", kind.to_lowercase());
        let version =
            json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.lab.example")},
            "spec": {"group": "lab.example", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]}})
    };
    let plain = |kind: &str, name: &str| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
    let mut objects = vec![plain("ConfigMap", "kept"), definition("Spare")];
    objects.extend([
        definition("Gadget"),
        plain("Namespace", "team"),
        definition("Unused"),
        plain("ConfigMap", "extra"),
    ]);
    let write_manifest = |objects: &[Value]| {
        write_file(&world.path("base.yaml"), String::from_iter(objects.iter().map(|object| format!("---\n{object}\n"))))
    };
    write_manifest(&objects)?;
    write_file(&world.path("store/Chart.yaml"), "apiVersion: v2\nname: store\nversion: 1.0.0\n")?;
    write_file(&world.path("store/templates/all.yaml"), CHART)?;
    let store = json!({"chart": "./store", "namespace": "default", "values": {"storage": true}});
    let addons = json!({"base": {"manifest": "base.yaml"}, "one": store, "two": store, "three": store});
    let mut file = world.file().with(&[N1], ALL_ROLES).set("addons", addons);
    let kubectl = world.build(&file)?;

    let gadget = |name| json!({"apiVersion": "lab.example/v1", "kind": "Gadget", "metadata": {"name": name}});
    let map = |number| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("m{number}"), "namespace": "team"}});
    let items: Vec<Value> = ["a", "b", "c"].map(gadget).into_iter().chain((0..CONFIG_MAPS).map(map)).collect();
    for part in items.chunks(100) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": part}).to_string();
        kubectl.command("create --validate=false -f -").feed(list.as_bytes())?;
    }
    let is_there = |what: &str| {
        let object = kubectl.get(what)?;
        ensure!(object["metadata"]["deletionTimestamp"].is_null(), "{what} is being deleted");
        Ok(())
    };
    let needs_confirming = |file: &ClusterFile, what: &str, words: &str| {
        world.write(file)?;
        let plan = world.quorate("plan").succeed()?;
        let unconfirmed = world.quorate("apply --yes").finish()?;
        is_there(what)?;
        unconfirmed.exited(2)?.mentions("--confirm lab")?;
        plan.mentions(words)?;
        world.quorate("apply --confirm lab").succeed()?;
        eventually("it to go", 20, || is_there(what).map_or(Ok(()), |()| anyhow::bail!("{what} is still there")))
    };

    world.check("objects that hold no data go with --yes, and the plan counts them", || {
        write_manifest(&objects[..4])?;
        let plan = world.quorate("plan").succeed()?;
        world.quorate("apply --yes").succeed()?;
        ensure!(is_there("configmap extra").is_err(), "the ConfigMap is still there");
        plan.mentions("1 ConfigMap")
    });
    world.check("a Namespace that leaves a manifest", || {
        write_manifest(&objects[..3])?;
        needs_confirming(&file, "namespace team", &format!("{CONFIG_MAPS} ConfigMaps"))
    });
    world.check("a definition that leaves a manifest", || {
        write_manifest(&objects[..2])?;
        needs_confirming(&file, "customresourcedefinition gadgets.lab.example", "3 Gadgets")
    });
    file = file.set("addons.one.values.storage", false);
    world.check("a claim that a chart no longer renders", || {
        needs_confirming(&file, "persistentvolumeclaim one", "PersistentVolumeClaim default/one")
    });
    file = file.set("addons.two.enabled", false);
    world.check("a claim of a chart that is turned off", || {
        needs_confirming(&file, "persistentvolumeclaim two", "PersistentVolumeClaim default/two")
    });
    world.check("a claim that belongs to an object which goes", || {
        let uid = kubectl.get("configmap three")?["metadata"]["uid"].take();
        let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "three", "uid": uid});
        let mut claim = kubectl.get("persistentvolumeclaim three")?;
        claim["metadata"] = json!({"name": "owned", "ownerReferences": [owner]});
        kubectl.command("create --validate=false -f -").feed(claim.to_string().as_bytes())?;
        kubectl.command("delete persistentvolumeclaim three").run()?;
        let off = file.clone().set("addons.three.enabled", false);
        needs_confirming(&off, "persistentvolumeclaim owned", "PersistentVolumeClaim default/owned")
    });

    let file = file.set("addons.three.enabled", false);
    world.check("an add-on that leaves the file is named as kept, with the line that removes it", || {
        world.write(&file.clone().set("addons", json!({"base": {"manifest": "base.yaml"}})))?;
        let kept = world.quorate("plan --exit-code --output json").succeed()?.finding("warning", "setting-kept")?;
        ensure!(kept.text.contains("addons.one") && kept.text.contains("enabled: false"), "it says {}", kept.text);
        Ok(())
    });
    world.check("so is a setting, and that line does remove it", || {
        world.apply(&file.clone().set("scheduler.args.v", "1"))?;
        world.write(&file)?;
        let kept = world.quorate("plan --exit-code --output json").succeed()?.finding("warning", "setting-kept")?;
        ensure!(kept.text.contains("scheduler: {args: {}}"), "it says {}", kept.text);
        world.apply(&file.clone().set("scheduler.args", json!({})))?;
        world.write(&file)?;
        let outcome = world.quorate("plan --exit-code --output json").succeed()?;
        ensure!(outcome.finding("warning", "setting-kept").is_err(), "it is still named");
        world.lab.sh(N1, "! pgrep -af '^kube-scheduler' | grep -- --v=1").map(drop)
    });
    world.check("`kubeconfig --out` merges into a file that only its owner can read", || merges_kubeconfig(world));
    Ok(())
}

fn merges_kubeconfig(world: &World) -> Result<()> {
    use std::os::unix::fs::PermissionsExt;

    let path = world.path("merged");
    let other = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "other", "cluster": {"server": "https://other.example"}}]});
    write_file(&path, other.to_string())?;
    for _ in 0..2 {
        let outcome = world.quorate("kubeconfig --out merged").succeed()?;
        ensure!(!outcome.printed().contains("client-key-data"), "the key was printed");
    }
    ensure!(std::fs::metadata(&path)?.permissions().mode() & 0o777 == 0o600, "others can read it");
    let kubectl = crate::e2e::Kubectl::new(&world.lab, world.version, path);
    let clusters = kubectl.command("config view --output=jsonpath={.clusters[*].name}").text()?;
    ensure!(clusters == "lab other", "it has the clusters {clusters}");
    kubectl.has_ready_nodes(&[N1])
}
