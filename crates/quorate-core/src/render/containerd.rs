//! containerd's unit and configuration.

use super::unit::{lasting_service, limits};
use super::{file, registries, yaml};
use crate::cluster::{Host, Settings};
use crate::file::File;
use crate::layout::{CNI_BIN_DIR, CNI_CONFIG_DIR};
use crate::program::Program;
use crate::registry::{CONTAINERD_CONFIG, REGISTRIES_DIR};
use crate::releases::pause_image;

pub(super) fn files(settings: &Settings, host: &Host) -> Vec<File> {
    let proxy = registries::proxy_file(settings, host);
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
        file(CONTAINERD_CONFIG, if has_login { 0o600 } else { 0o644 }, &config(settings, host)),
    ];
    proxy.into_iter().chain(files).collect()
}

fn config(settings: &Settings, host: &Host) -> String {
    let pause = yaml::quoted(&settings.image(&pause_image(&settings.versions)));
    let restrict = format!("restrict_oom_score_adj = {}", !host.platform.can_raise_limits);
    // containerd 2 split the CRI plugin in two. Releases with a later format convert this one as they start.
    let (head, images, runtime) = if settings.versions.containerd.major < 2 {
        let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
        (format!("version = 2\n\n[{cri}]\nsandbox_image = {pause}\n{restrict}"), cri, cri)
    } else {
        let (images, runtime) =
            (r#"plugins."io.containerd.cri.v1.images""#, r#"plugins."io.containerd.cri.v1.runtime""#);
        (
            format!("version = 3\n\n[{images}.pinned_images]\nsandbox = {pause}\n\n[{runtime}]\n{restrict}"),
            images,
            runtime,
        )
    };
    // Distributions' builds have other defaults. From 2.1 on, the setting is a list.
    let containerd = settings.versions.containerd;
    let plugins = if (containerd.major, containerd.minor) < (2, 1) {
        format!("bin_dir = \"{CNI_BIN_DIR}\"")
    } else {
        format!("bin_dirs = [\"{CNI_BIN_DIR}\"]")
    };
    format!(
        "{head}\n\n\
         [{runtime}.cni]\n{plugins}\nconf_dir = \"{CNI_CONFIG_DIR}\"\n\n\
         [{runtime}.containerd.runtimes.runc]\nruntime_type = \"io.containerd.runc.v2\"\n\n\
         [{runtime}.containerd.runtimes.runc.options]\nSystemdCgroup = true\n\n\
         [{images}.registry]\nconfig_path = \"{REGISTRIES_DIR}\"\n{}",
        registries::logins(&settings.images, images)
    )
}
