//! containerd's unit and configuration.

use quorate_model::base::json::merge_patch;
use quorate_model::base::{CNI_BIN_DIR, CNI_CONFIG_DIR, File, Program};
use quorate_model::base::{CONTAINERD_DROP_INS, CONTAINERD_MERGED, DAEMON, TASK_COMMAND};
use quorate_model::cluster::Extras;
use quorate_model::cluster::Settings;
use quorate_model::cluster::releases::pause_image;
use quorate_model::cluster::{CONTAINERD_CONFIG, Cluster, Host, REGISTRIES_DIR};
use quorate_model::spec::RuntimeSpec;
use serde_json::{Value, json};

use super::unit::{lasting_service, limits};
use super::{registries, toml_file};

const RUNC_SHIM: &str = "io.containerd.runc.v2";

pub(super) fn files(cluster: &Cluster, host: &Host) -> Vec<File> {
    let settings = &cluster.settings;
    let extras = settings.extras_for(host);
    let proxy = registries::proxy_file(cluster, host);
    let environment = proxy.as_ref().map(|file| format!("EnvironmentFile={}\n", file.path)).unwrap_or_default();

    // The user's own settings may hold a login too.
    let has_login = !extras.containerd.is_empty()
        || settings.images.registries.values().any(|registry| registry.username.is_some());
    let merge = if merges_drop_ins(settings) || !imports(host, &extras) {
        String::new()
    } else {
        format!("ExecStartPre=-{DAEMON} {TASK_COMMAND} merge-drop-ins\n")
    };
    // Only the main process is stopped, so containers outlive a restart.
    let service = format!(
        "Type=notify\n{environment}{merge}ExecStart={}\nDelegate=yes\nKillMode=process\nTasksMax=infinity\n{}",
        Program::Containerd.host_path(),
        limits(&host.platform)
    );
    let files = [
        lasting_service("containerd.service", "containerd", "After=network.target local-fs.target\n", &service),
        toml_file(CONTAINERD_CONFIG, if has_login { 0o600 } else { 0o644 }, &config(cluster, host, &extras)),
    ];
    proxy.into_iter().chain(files).collect()
}

/// An earlier containerd lets an import replace all of a plugin's settings.
pub fn merges_drop_ins(settings: &Settings) -> bool {
    settings.versions.containerd.line() >= (2, 1)
}

fn imports(host: &Host, extras: &Extras) -> bool {
    !host.platform.needs_no_imports || extras.files.keys().any(|path| path.starts_with(CONTAINERD_DROP_INS))
}

fn config(cluster: &Cluster, host: &Host, extras: &Extras) -> Value {
    let merged = (!merges_drop_ins(&cluster.settings)).then_some(CONTAINERD_MERGED);
    let mut config = plugins(cluster, host, extras);
    if imports(host, extras) {
        config["imports"] =
            [CONTAINERD_DROP_INS].into_iter().chain(merged).map(|folder| format!("{folder}/*.toml")).collect();
    }
    if let Some(root) = &extras.containerd_root {
        config["root"] = json!(root);
    }
    merge_patch(&mut config, &extras.containerd);
    config
}

fn runtime_table(runtime: &RuntimeSpec) -> Value {
    let shim = runtime.r#type.as_deref().unwrap_or(RUNC_SHIM);
    let mut options = if shim == RUNC_SHIM { json!({"SystemdCgroup": true}) } else { json!({}) };
    if let Some(binary) = &runtime.binary {
        options["BinaryName"] = json!(binary);
    }
    runtime.options.iter().for_each(|own| merge_patch(&mut options, own));
    json!({"runtime_type": shim, "options": options})
}

fn plugins(cluster: &Cluster, host: &Host, extras: &Extras) -> Value {
    let settings = &cluster.settings;
    let (containerd, pause) = (settings.versions.containerd, settings.image(&pause_image(&settings.versions)));
    let mut runtime = json!({
        "restrict_oom_score_adj": !host.platform.can_raise_limits,
        "cni": {"conf_dir": CNI_CONFIG_DIR},
        "containerd": {"runtimes": {"runc": runtime_table(&RuntimeSpec::default())}},
    });
    for (name, own) in &extras.runtimes {
        runtime["containerd"]["runtimes"][name] = runtime_table(own);
        if own.default == Some(true) {
            runtime["containerd"]["default_runtime_name"] = json!(name);
        }
    }
    // Distributions' builds have other defaults. From 2.1 on, the setting is a list.
    if (containerd.major, containerd.minor) < (2, 1) {
        runtime["cni"]["bin_dir"] = json!(CNI_BIN_DIR);
    } else {
        runtime["cni"]["bin_dirs"] = json!([CNI_BIN_DIR]);
    }
    let mut registry = json!({"config_path": REGISTRIES_DIR});
    for (server, login) in registries::logins(cluster) {
        registry["configs"][server]["auth"] = login;
    }
    // containerd 2 split the CRI plugin in two. Releases with a later format convert this one as they start.
    if containerd.major < 2 {
        (runtime["sandbox_image"], runtime["registry"]) = (json!(pause), registry);
        return json!({"version": 2, "plugins": {"io.containerd.grpc.v1.cri": runtime}});
    }
    let images = json!({"pinned_images": {"sandbox": pause}, "registry": registry});
    json!({"version": 3, "plugins": {"io.containerd.cri.v1.images": images, "io.containerd.cri.v1.runtime": runtime}})
}
