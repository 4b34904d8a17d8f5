//! Modules and sysctls in the running kernel.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use quorate_model::rpc::PrepareKernel;
use quorate_shared::command;

use crate::sys::state::HostState;

fn sysctl_path(state: &HostState, key: &str) -> PathBuf {
    let parts: Vec<String> = key.split('.').map(|part| part.replace('/', ".")).collect();
    state.path(&format!("/proc/sys/{}", parts.join("/")))
}

/// With single spaces between its words.
pub fn sysctl(state: &HostState, key: &str) -> Option<String> {
    Some(fs::read_to_string(sysctl_path(state, key)).ok()?.split_whitespace().collect::<Vec<_>>().join(" "))
}

pub async fn prepare(state: Arc<HostState>, kernel: PrepareKernel) -> Result<()> {
    state.require_lock()?;
    // A module that cannot be loaded is often built in, or loaded by the machine that holds this container.
    let mut unloaded = String::new();
    for module in kernel.modules.iter().filter(|module| !state.path(&format!("/sys/module/{module}")).exists()) {
        if let Err(error) = command::run("modprobe", &["--", module]).await {
            anyhow::ensure!(!kernel.required.contains(module), "cannot load the module {module}: {error:#}");
            unloaded += &format!("; module {module} was not loaded: {error:#}");
        }
    }
    for (key, value) in
        kernel.sysctls_in_order().into_iter().filter(|(key, value)| sysctl(&state, key).as_ref() != Some(*value))
    {
        let file = OpenOptions::new().write(true).open(sysctl_path(&state, key));
        if let Err(error) = file.and_then(|mut file| file.write_all(value.as_bytes())) {
            let hint = if key.starts_with("net.bridge.") {
                "; load br_netfilter on the machine that runs the kernel"
            } else {
                ""
            };
            bail!("cannot set the sysctl {key} to {value}: {error}{unloaded}{hint}");
        }
        let spelled = sysctl(&state, key).filter(|own| own != value);
        spelled.map_or(Ok(()), |own| Err(anyhow::anyhow!("the kernel has {key} as \"{own}\"; write it so")))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_sysctl_that_the_kernel_lacks_names_its_module() {
        let (_root, state) = crate::host::fixture::host_with(&[("/proc/sys/net/ipv4/ip_forward", "0\n")]);
        let state = Arc::new(state);
        let set = |key: &str| {
            prepare(
                state.clone(),
                PrepareKernel {
                    required: Default::default(),
                    modules: vec![],
                    sysctls: [(key.into(), "1".into())].into(),
                },
            )
        };
        assert!(set("net.ipv4.ip_forward").await.unwrap_err().to_string().contains("lock"));
        state.mark_locked();
        set("net.ipv4.ip_forward").await.unwrap();
        assert_eq!(sysctl(&state, "net.ipv4.ip_forward").unwrap(), "1");
        assert!(set("net.bridge.bridge-nf-call-iptables").await.unwrap_err().to_string().contains("br_netfilter"));
    }
}
