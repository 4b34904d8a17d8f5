//! containerd's unit and configuration.

use quorate_model::base::{CNI_BIN_DIR, CNI_CONFIG_DIR, File, Program};
use quorate_model::cluster::releases::pause_image;
use quorate_model::cluster::{CONTAINERD_CONFIG, Cluster, Host, REGISTRIES_DIR};
use serde_json::{Value, json};

use super::unit::{lasting_service, limits};
use super::{registries, toml_file};

pub(super) fn files(cluster: &Cluster, host: &Host) -> Vec<File> {
    let settings = &cluster.settings;
    let proxy = registries::proxy_file(cluster, host);
    let environment = proxy.as_ref().map(|file| format!("EnvironmentFile={}\n", file.path)).unwrap_or_default();
    let has_login = settings.images.registries.values().any(|registry| registry.username.is_some());
    // Only the main process is stopped, so containers outlive a restart.
    let service = format!(
        "Type=notify\n{environment}ExecStart={}\nDelegate=yes\nKillMode=process\nTasksMax=infinity\n{}",
        Program::Containerd.host_path(),
        limits(&host.platform)
    );
    let files = [
        lasting_service("containerd.service", "containerd", "After=network.target local-fs.target\n", &service),
        toml_file(CONTAINERD_CONFIG, if has_login { 0o600 } else { 0o644 }, &config(cluster, host)),
    ];
    proxy.into_iter().chain(files).collect()
}

fn config(cluster: &Cluster, host: &Host) -> Value {
    let settings = &cluster.settings;
    let (containerd, pause) = (settings.versions.containerd, settings.image(&pause_image(&settings.versions)));
    let mut runtime = json!({
        "restrict_oom_score_adj": !host.platform.can_raise_limits,
        "cni": {"conf_dir": CNI_CONFIG_DIR},
        "containerd": {"runtimes": {"runc": {"runtime_type": "io.containerd.runc.v2", "options": {"SystemdCgroup": true}}}},
    });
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
