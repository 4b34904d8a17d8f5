//! Changes some settings of a member that another tool laid out, and keeps all else in its file.

use crate::observed::installation::Flags;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::unit::environment;
use super::{EtcdMember, KUBESPRAY_ETCD_ENV, Manifest, Runner};
use crate::base::{File, yaml};
use crate::cluster::variable_for;
use crate::observed::installation::unit::environment_entry;

/// A day, with kubeadm's period of 10 s. Its own 24 would restart a learner in the middle of a long snapshot.
const STARTUP_FAILURES: u32 = 8640;

/// New values by name. `None` removes.
pub type Changes = BTreeMap<String, Option<String>>;

impl EtcdMember {
    /// The one file that holds its settings: kubeadm's manifest, or kubespray's environment file.
    pub fn settings_file(&self) -> Option<File> {
        match &self.runner {
            Runner::Pod(pod) => Some(File { path: pod.path.clone(), mode: 0o600, text: pod.text.expose().into() }),
            Runner::Unit { .. } => Some(File {
                path: KUBESPRAY_ETCD_ENV.into(),
                mode: 0o640,
                text: self.env_text.as_ref()?.expose().into(),
            }),
        }
    }

    /// That file with these flags and variables, and a pod's with any new image.
    pub fn edited(&self, flags: &Changes, env: &Changes, image: Option<&str>) -> Option<File> {
        let file = self.settings_file()?;
        let text = match self.manifest() {
            Some(manifest) => {
                let mut pod = manifest.pod();
                edit_pod(&mut pod, flags, env);
                if let Some((own, image)) = pod.pointer_mut("/spec/containers/0/image").zip(image) {
                    *own = json!(image);
                }
                yaml::to_string(&pod)
            }
            None => {
                let variables = flags.iter().map(|(flag, value)| (variable_for(flag), value.clone()));
                edit_variables(&file.text, &env.clone().into_iter().chain(variables).collect())
            }
        };
        Some(File { text, ..file })
    }

    /// Its flags and its variables, once these flags and variables have changed.
    pub fn settings_after(&self, (of_flags, of_env): &(Changes, Changes)) -> (Flags, Flags) {
        let mut env: Changes =
            self.env.iter().map(|(name, value)| (name.clone(), Some(value.expose().into()))).collect();
        env.extend(of_env.clone().into_iter().chain(of_flags.keys().map(|flag| (variable_for(flag), None))));
        let own = self.flags.iter().filter(|(flag, _)| !env.contains_key(&variable_for(flag)));
        let [flags, env] = [own.chain(given(of_flags)).collect::<Vec<_>>(), given(&env).collect()]
            .map(|all| all.into_iter().map(|(name, value)| (name.clone(), value.clone())).collect());
        (flags, env)
    }

    /// That file, for a member that has no data and is to join those in `initial_cluster`.
    pub fn joining(&self, initial_cluster: String) -> Option<File> {
        let flags = [
            ("initial-cluster", Some(initial_cluster)),
            ("initial-cluster-state", Some("existing".to_owned())),
            // Left by an attempt at a rescue, it would drop all other members at the next restart.
            ("force-new-cluster", None),
        ];
        let flags: Changes = flags.into_iter().map(|(flag, value)| (flag.to_owned(), value)).collect();
        let env = Changes::from([(variable_for("force-new-cluster"), None)]);
        let Some(mut pod) = self.manifest().map(Manifest::pod) else { return self.edited(&flags, &env, None) };
        edit_pod(&mut pod, &flags, &env);
        allow_slow_start(&mut pod);
        Some(File { text: yaml::to_string(&pod), ..self.settings_file()? })
    }
}

pub fn allow_slow_start(pod: &mut Value) {
    let Some(container) = pod.pointer_mut("/spec/containers/0").and_then(Value::as_object_mut) else { return };
    let probe = ["startupProbe", "livenessProbe"].iter().find_map(|probe| container.get(*probe)?.as_object().cloned());
    if let Some(mut probe) = probe {
        probe.insert("failureThreshold".into(), json!(STARTUP_FAILURES));
        container.insert("startupProbe".into(), probe.into());
    }
}

/// etcd refuses to start when a setting is both a flag and a variable, so setting one takes the other away.
pub fn edit_pod(pod: &mut Value, flags: &Changes, env: &Changes) {
    // The kubelet expands `$(NAME)`, and makes `$` of `$$`.
    let literal = |text: &str| text.replace('$', "$$");
    let Some(container) = pod.pointer_mut("/spec/containers/0").and_then(Value::as_object_mut) else { return };
    let mut take = |key: &str| container.remove(key).and_then(|list| list.as_array().cloned());
    let (command, arguments, mut variables) = (take("command"), take("args"), take("env").unwrap_or_default());
    let key = if command.is_some() { "command" } else { "args" };
    let is_replaced =
        |flag: &str| flags.contains_key(flag) || env.get(&variable_for(flag)).is_some_and(Option::is_some);
    let mut words = Vec::new();
    let mut old = command.into_iter().chain(arguments).flatten().peekable();
    while let Some(word) = old.next() {
        let flag = word.as_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
        if !is_replaced(flag.split('=').next().unwrap_or_default()) {
            words.push(word);
        } else if !flag.contains('=') {
            old.next_if(|value| !value.as_str().is_some_and(|value| value.starts_with('-')));
        }
    }
    words.extend(given(flags).map(|(flag, value)| json!(literal(&format!("--{flag}={value}")))));
    container.insert(key.into(), words.into());

    let of_flags: Vec<String> = given(flags).map(|(flag, _)| variable_for(flag)).collect();
    let is_kept = |name: &str| !env.contains_key(name) && !of_flags.iter().any(|taken| taken == name);
    variables.retain(|entry| entry["name"].as_str().is_none_or(is_kept));
    let new = given(env).filter(|(name, _)| !of_flags.contains(name));
    variables.extend(new.map(|(name, value)| json!({"name": name, "value": literal(value)})));
    if !variables.is_empty() {
        container.insert("env".into(), variables.into());
    }
}

fn given(changes: &Changes) -> impl Iterator<Item = (&String, &String)> {
    changes.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)))
}

/// Each changed variable keeps its place, and new ones come last.
fn edit_variables(text: &str, changes: &Changes) -> String {
    let mut left: BTreeMap<&String, &String> = given(changes).collect();
    let mut edited = String::new();
    for line in text.lines() {
        match environment(line).pop().filter(|(name, _)| changes.contains_key(name)) {
            Some((name, _)) => edited.extend(left.remove(&name).map(|value| variable(&name, value))),
            None => edited.extend([line, "\n"]),
        }
    }
    edited.extend(left.into_iter().map(|(name, value)| variable(name, value)));
    edited
}

/// Bare where it can be, as kubespray writes it.
pub fn variable(name: &str, value: &str) -> String {
    let is_plain = value.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./=,:[]".contains(letter));
    if is_plain { format!("{name}={value}\n") } else { environment_entry(name, value) }
}
