//! Runtimes, sysctls, the kubelet's flags, and the control plane's volumes.

use quorate_model::base::json::lay_over;
use quorate_model::spec::HostSpec;
use serde_json::{Value as Json, json};

use super::groups::Scope;
use super::kind::Kind;
use super::reader::{Reader, ask, field_in};
use super::report::Outcome;

/// A variable, its field, what it must be, and how it is converted.
type Conversion = (&'static str, &'static str, &'static str, fn(&Json) -> Option<Json>);

const OF_HOSTS: [Conversion; 5] = [
    ("containerd_storage_dir", "containerd.root", "a folder", |folder| Kind::Text.convert(folder)),
    (
        "containerd_additional_runtimes",
        "containerd.runtimes",
        "a list of runtimes, each with a `name` and a `type`",
        runtimes,
    ),
    ("containerd_default_runtime", "containerd.runtimes", "a name", |name| {
        Some(json!({name.as_str()?: {"default": true}}))
    }),
    ("kubelet_custom_flags", "kubelet.args", "a list such as [--name=value]", flags),
    ("additional_sysctl", "sysctls", "a list of items with `name` and `value`", |all| {
        all.as_array()?.iter().map(|own| Some((own["name"].as_str()?, Kind::Text.convert(&own["value"])?))).collect()
    }),
];

fn runtimes(all: &Json) -> Option<Json> {
    let runtime = |own: &Json| {
        let mut options = own["options"].as_object().cloned().unwrap_or_default();
        options.retain(|_, value| value != "");
        // kubespray writes them into TOML as they are, so their quotes are part of the text.
        for value in options.values_mut() {
            if let Some(parsed) = value.as_str().and_then(|text| serde_json::from_str(text).ok()) {
                *value = parsed;
            }
        }
        let is_whole =
            own.as_object()?.keys().all(|key| ["name", "type", "options", "engine", "root"].contains(&key.as_str()));
        Some((
            own["name"].as_str().filter(|_| is_whole)?.to_owned(),
            json!({"type": own["type"].as_str()?, "options": options}),
        ))
    };
    all.as_array()?.iter().map(runtime).collect()
}

fn flags(all: &Json) -> Option<Json> {
    let flag = |text: &Json| {
        let text = text.as_str()?.strip_prefix("--")?;
        let (name, value) = text.split_once(['=', ' ']).unwrap_or((text, "true"));
        Some((name.to_owned(), value.to_owned()))
    };
    Kind::Texts.convert(all)?.as_array()?.iter().map(flag).collect()
}

fn volumes(all: &Json) -> Option<Json> {
    let volume = |own: &Json| {
        let is_writable = crate::value::truth(&own["readOnly"]).map_or(own["writable"] == true, |read_only| !read_only);
        Some(
            json!({"path": own["hostPath"].as_str()?, "mountPath": own["mountPath"].as_str()?, "writable": is_writable}),
        )
    };
    all.as_array()?.iter().map(volume).collect()
}

/// What all hosts have alike goes to the cluster.
pub fn map(reader: &mut Reader, hosts: &mut [HostSpec]) {
    if let Some(setting) = reader.on(Scope::ControlPlanes, "helm_enabled", "helm") {
        reader.carry(&setting, "helm", true.into());
    }
    for (name, section) in
        [("apiserver", "apiServer"), ("controller_manager", "controllerManager"), ("scheduler", "scheduler")]
    {
        let (name, path) = (format!("{name}_extra_volumes"), format!("{section}.volumes"));
        let Some(setting) = reader.shared(Scope::ControlPlanes, ask(&name, Kind::Any, &path)) else { continue };
        match volumes(&setting.value) {
            Some(volumes) => reader.carry(&setting, &path, volumes),
            None => reader.invalid(&setting, "a list of items with `hostPath` and `mountPath`", &path),
        }
    }
    let (members, mut own) = (reader.members.clone(), vec![json!({}); hosts.len()]);
    for (name, path, wanted, convert) in OF_HOSTS {
        if !reader.is_written(name) {
            continue;
        }
        let mut values = Vec::new();
        for &id in &members.all {
            let is_meant = path == "sysctls" || members.nodes.binary_search(&id).is_ok();
            let setting = is_meant.then(|| reader.on_host(id, ask(name, Kind::Any, path))).flatten();
            let is_usual =
                |setting: &_| matches!(super::reader::Setting::text(setting), "runc" | "/var/lib/containerd");
            setting
                .iter()
                .filter(|setting| is_usual(setting))
                .for_each(|setting| reader.settle(setting, Outcome::NotNeeded, "Quorate's default is the same"));
            let value =
                setting.filter(|setting| !is_usual(setting)).and_then(|setting| match convert(&setting.value) {
                    Some(value) => Some((setting, value)),
                    None => {
                        reader.invalid(&setting, wanted, path);
                        None
                    }
                });
            values.push((is_meant, value));
        }
        let meant = Vec::from_iter(
            values.iter().filter(|(is_meant, _)| *is_meant).map(|(_, own)| own.as_ref().map(|(_, value)| value)),
        );
        let is_shared = meant.windows(2).all(|pair| pair[0] == pair[1]);
        for (place, (setting, value)) in
            values.into_iter().enumerate().filter_map(|(place, (_, own))| Some((place, own?)))
        {
            if is_shared {
                let mut whole = reader.field(path).clone();
                lay_over(&mut whole, &value);
                reader.carry(&setting, path, whole);
            } else {
                lay_over(field_in(&mut own[place], path), &value);
                reader.current = Some(hosts[place].name.clone());
                reader.carry_on_host(&setting, path);
                reader.current = None;
            }
        }
    }
    for (host, fields) in hosts.iter_mut().zip(own).filter(|(_, fields)| *fields != json!({})) {
        let mut whole = json!(host);
        lay_over(&mut whole, &fields);
        serde_json::from_value(whole).into_iter().for_each(|whole| *host = whole);
    }
}
