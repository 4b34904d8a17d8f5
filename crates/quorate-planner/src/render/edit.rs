//! Small changes to a static pod's manifest, whoever wrote it. A manifest that needs none stays as it is, byte for byte.

use quorate_model::base::{File, NOTICE, PKI_DIR, yaml};
use quorate_model::observed::Manifest;
use serde_json::{Value, json};

pub fn flag(manifest: &File, name: &str) -> Option<String> {
    Manifest::parse(&manifest.path, &manifest.text)?.flags.remove(name)
}

/// `None` takes the flag away.
pub fn with_flag(manifest: &File, name: &str, value: Option<&str>) -> File {
    if flag(manifest, name).as_deref() == value {
        return manifest.clone();
    }
    edited(manifest, |pod| {
        let words = pod.pointer_mut("/spec/containers/0/command")?.as_array_mut()?;
        let name_of = |word: &Value| Some(word.as_str()?.strip_prefix("--")?.split('=').next()?.to_owned());
        words.retain(|word| name_of(word).as_deref() != Some(name));
        if let Some(value) = value {
            let later = words.iter().position(|word| name_of(word).is_some_and(|other| *other > *name));
            words.insert(later.unwrap_or(words.len()), json!(format!("--{name}={value}")));
        }
        Some(())
    })
}

/// Mounts the folder of the keys, which kubespray's pods have only at another path.
pub fn with_keys(manifest: &File) -> File {
    let (name, folder) = ("quorate-keys", PKI_DIR);
    if Manifest::parse(&manifest.path, &manifest.text).is_none_or(|pod| pod.host_path(folder).is_some()) {
        return manifest.clone();
    }
    edited(manifest, |pod| {
        let mount = json!({"name": name, "mountPath": folder, "readOnly": true});
        pod.pointer_mut("/spec/containers/0/volumeMounts")?.as_array_mut()?.push(mount);
        let volume = json!({"name": name, "hostPath": {"path": folder, "type": "Directory"}});
        pod.pointer_mut("/spec/volumes")?.as_array_mut()?.push(volume);
        Some(())
    })
}

/// The same pod, which the kubelet takes for another one.
pub fn twin(manifest: &File) -> File {
    edited(manifest, |pod| {
        let annotations = pod.get_mut("metadata")?.as_object_mut()?.entry("annotations").or_insert(json!({}));
        annotations.as_object_mut()?.insert("quorate/replacing".to_owned(), json!("true"));
        Some(())
    })
}

fn edited(manifest: &File, change: impl FnOnce(&mut Value) -> Option<()>) -> File {
    let mut pod = serde_saphyr::from_str(&manifest.text).unwrap_or_default();
    let notice = if manifest.text.starts_with(NOTICE) { NOTICE } else { "" };
    match change(&mut pod) {
        Some(()) => File { text: format!("{notice}{}", yaml::to_string(&pod)), ..manifest.clone() },
        None => manifest.clone(),
    }
}
