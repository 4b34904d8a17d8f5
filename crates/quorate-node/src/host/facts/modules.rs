//! Which of the kernel modules that a node may need cannot be had. What cannot be told counts as there.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;

use flate2::read::GzDecoder;
use quorate_model::observed::Absence;

use crate::sys::disk::{entries, text};
use crate::sys::state::HostState;

/// Each with its option in the kernel's configuration.
const MODULES: [(&str, &str); 9] = [
    ("overlay", "OVERLAY_FS"),
    ("br_netfilter", "BRIDGE_NETFILTER"),
    ("bridge", "BRIDGE"),
    ("veth", "VETH"),
    ("nf_conntrack", "NF_CONNTRACK"),
    ("nf_tables", "NF_TABLES"),
    ("ip_vs", "IP_VS"),
    ("ip_vs_rr", "IP_VS_RR"),
    ("vxlan", "VXLAN"),
];
const MODPROBE_DIRS: [&str; 3] = ["/etc/modprobe.d", "/run/modprobe.d", "/usr/lib/modprobe.d"];

pub fn missing(state: &HostState, kernel: &str, owns_kernel: bool) -> BTreeMap<String, Absence> {
    let index = |name: &str| text(state, &format!("/lib/modules/{kernel}/modules.{name}"));
    let (built_in, loadable, config) = (index("builtin"), index("dep"), config(state, kernel));
    let lists = |index: &str, module: &str| index.contains(&format!("/{module}.ko"));
    let absence = |module: &str, option: &str| {
        let built_as = |how: char| config.contains(&format!("\nCONFIG_{option}={how}"));
        if is_loaded(state, module) || lists(&built_in, module) || built_as('y') {
            None
        } else if !config.is_empty() && !built_as('m') {
            Some(Absence::NotInstalled)
        } else if !owns_kernel {
            // The machine's kernel loads the others when a container first uses them.
            (module == "br_netfilter").then_some(Absence::NotLoaded)
        } else if lists(&loadable, module) {
            forbidden_by(state, module).map(Absence::Forbidden)
        } else if loadable.is_empty() {
            built_as('m').then_some(Absence::KernelReplaced)
        } else {
            (built_as('m') || !built_in.is_empty()).then_some(Absence::NotInstalled)
        }
    };
    MODULES.into_iter().filter_map(|(module, option)| Some((module.to_owned(), absence(module, option)?))).collect()
}

/// A built-in module without parameters is not in `/sys/module`.
fn is_loaded(state: &HostState, module: &str) -> bool {
    state.path(&format!("/sys/module/{module}")).exists()
        || (module == "br_netfilter" && state.path("/proc/sys/net/bridge").exists())
}

fn config(state: &HostState, kernel: &str) -> String {
    let mut packed = String::new();
    let read =
        File::open(state.path("/proc/config.gz")).and_then(|file| GzDecoder::new(file).read_to_string(&mut packed));
    if read.is_ok() { packed } else { text(state, &format!("/boot/config-{kernel}")) }
}

/// Hardening guides replace a module's loading by a command that does nothing. A `blacklist` line stops no `modprobe`.
fn forbidden_by(state: &HostState, module: &str) -> Option<String> {
    if text(state, "/proc/sys/kernel/modules_disabled").trim() == "1" {
        return Some("the sysctl kernel.modules_disabled".to_owned());
    }
    let forbids = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["install", name, command] => {
            name.replace('-', "_") == module && (command.ends_with("/true") || command.ends_with("/false"))
        }
        _ => false,
    };
    MODPROBE_DIRS.into_iter().find_map(|folder| {
        let mut files = entries(state.path(folder)).filter(|file| file.path().extension() == Some("conf".as_ref()));
        let file = files.find(|file| fs::read_to_string(file.path()).is_ok_and(|rules| rules.lines().any(forbids)))?;
        Some(format!("{folder}/{}", file.file_name().display()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;

    const BUILT_IN: (&str, &str) = ("/lib/modules/6.1/modules.builtin", "kernel/drivers/net/veth.ko\n");
    const LOADABLE: (&str, &str) = ("/lib/modules/6.1/modules.dep", "kernel/fs/overlayfs/overlay.ko.zst:\n");
    const CONFIG: (&str, &str) = ("/boot/config-6.1", "#\nCONFIG_OVERLAY_FS=m\nCONFIG_VETH=y\nCONFIG_IP_VS_RR=m\n");

    fn absence(module: &str, files: &[(&str, &str)], owns_kernel: bool) -> Option<Absence> {
        missing(&host_with(files).1, "6.1", owns_kernel).remove(module)
    }

    #[test]
    fn a_module_may_be_built_in_loaded_or_loadable() {
        for module in ["veth", "overlay", "vxlan"] {
            assert_eq!(absence(module, &[BUILT_IN, LOADABLE, ("/sys/module/vxlan/refcnt", "")], true), None);
        }
        assert_eq!(absence("ip_vs", &[BUILT_IN, LOADABLE], true), Some(Absence::NotInstalled));
        assert_eq!(absence("ip_vs", &[CONFIG], false), Some(Absence::NotInstalled));
        assert_eq!(missing(&host_with(&[]).1, "6.1", true), BTreeMap::new(), "nothing is known");
    }

    #[test]
    fn the_reason_for_an_absence_is_told() {
        assert_eq!(absence("overlay", &[CONFIG], true), Some(Absence::KernelReplaced));
        assert_eq!(absence("overlay", &[CONFIG], false), None);
        assert_eq!(absence("br_netfilter", &[], false), Some(Absence::NotLoaded));
        let with_rule = |rule| absence("overlay", &[LOADABLE, ("/etc/modprobe.d/cis.conf", rule)], true);
        assert_eq!(
            with_rule("install overlay /bin/false\n"),
            Some(Absence::Forbidden("/etc/modprobe.d/cis.conf".into()))
        );
        assert_eq!(with_rule("blacklist overlay\n# install overlay /bin/true\n"), None);
    }
}
