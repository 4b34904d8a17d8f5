//! One look at the host, which changes nothing.

mod ipv6;
mod modules;
mod network;
mod platform;
mod system;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use nix::sys::statvfs::statvfs;
use nix::sys::utsname::uname;
use quorate_model::base::{Arch, DAEMON_CONFIG, PKI_DIR, Service};
use quorate_model::observed::{Facts, ServiceState, System};
use quorate_model::rpc::GatherFacts;
use quorate_model::stored::Config;
use quorate_shared::command;

pub(super) use self::platform::nameservers;
use crate::sys::disk::text;
use crate::sys::state::HostState;
use crate::sys::systemd::Unit;
use crate::sys::{blocking, installed, systemd};
use crate::virtual_ip;

const TOOLS: [&str; 6] = ["nft", "iptables", "conntrack", "ipset", "modprobe", "mount"];

pub async fn gather(state: Arc<HostState>, _: GatherFacts) -> Result<Facts> {
    let held_before = virtual_ip::held().await?;
    let (mut facts, routes, services) =
        tokio::try_join!(blocking(&state, from_files), network::routes(), services(&state))?;
    virtual_ip::set_apart(&mut facts, held_before).await?;
    let system = System { leased: network::leased().await?, ..facts.system };
    // Read last, to be as close as possible to the moment at which the operator's side compares it.
    let clock_ms =
        SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis().try_into()?;
    Ok(Facts { routes, services, clock_ms, system, ..facts })
}

fn from_files(state: &HostState) -> Result<Facts> {
    let system = uname()?;
    let machine = system.machine().to_string_lossy();
    let arch = Arch::from_machine(&machine).with_context(|| format!("Quorate does not run on {machine}"))?;
    let platform = platform::of(state, arch);
    let release = [text(state, "/etc/os-release"), text(state, "/usr/lib/os-release")].join("\n");
    let memory_kib = field(&text(state, "/proc/meminfo"), "MemTotal:", 0).and_then(|number| number.parse::<u64>().ok());
    let disk = statvfs(&state.path("/var/lib")).context("cannot look at /var/lib")?;
    let (mut record, record_fault) = state.record().map_or_else(|fault| (None, Some(fault)), |found| (found, None));
    record.iter_mut().filter_map(|record| record.pending_keys.as_mut()).for_each(BTreeMap::clear);
    let (addresses, kernel) = (network::addresses(state)?, system.release().to_string_lossy().into_owned());
    let missing_modules = modules::missing(state, &kernel, platform.owns_kernel);
    let installation = installed::installation(state);
    let etcd_disk = installation.etcd.as_ref().and_then(|member| statvfs(&state.path(&member.data_dir)).ok());
    let daemon_config = std::fs::read(state.path(DAEMON_CONFIG)).ok();
    Ok(Facts {
        daemon_fault: daemon_config.and_then(|bytes| Some(Config::parse(&bytes).err()?.to_string())),
        etcd_free_bytes: etcd_disk.map(|disk| disk.blocks_available() * disk.fragment_size()),
        keyed_at: keyed_at(state),
        hostname: system.nodename().to_string_lossy().into_owned(),
        machine_id: text(state, "/etc/machine-id").trim().to_owned(),
        os: after(&release, "PRETTY_NAME=").unwrap_or("Linux").trim().trim_matches(['"', '\'']).to_owned(),
        kernel,
        cpus: std::thread::available_parallelism()?.get().try_into()?,
        memory_bytes: memory_kib.context("/proc/meminfo gives no MemTotal")? * 1024,
        free_disk_bytes: disk.blocks_available() * disk.fragment_size(),
        system: System { missing_modules, ..system::of(state, &release, &addresses) },
        clock_ms: 0,
        addresses,
        virtual_ips: Default::default(),
        routes: Vec::new(),
        ssh_address: ssh_address(),
        listening: network::listening(state),
        tools: TOOLS.into_iter().filter(|tool| command::is_installed(tool)).map(str::to_owned).collect(),
        nameservers: platform::nameservers(state, &platform.resolv_conf),
        platform,
        services: BTreeMap::new(),
        installation,
        record,
        record_fault,
    })
}

/// The key may have been replaced since, and not every file system knows a folder's age.
fn keyed_at(state: &HostState) -> Option<i64> {
    let key = state.path(&format!("{PKI_DIR}/sa.key")).metadata().ok()?.mtime();
    let folder = state
        .path(PKI_DIR)
        .metadata()
        .and_then(|folder| folder.created())
        .ok()
        .and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    Some(folder.map_or(key, |since| key.min(since.as_secs().cast_signed())))
}

async fn services(state: &HostState) -> Result<BTreeMap<Service, ServiceState>> {
    let all = systemd::show_existing(state, &Service::ALL.map(Service::units).concat()).await?;
    let state = |service: Service| {
        let units = || all.iter().filter(|unit| service.units().contains(&unit.name));
        let unit_path = units().rfind(|unit| !unit.path.is_empty())?.path.clone();
        let all_are = |wanted: fn(&Unit) -> bool| units().filter(|unit| wanted(unit)).count() == service.units().len();
        let (active, enabled) = (all_are(|unit| unit.active), all_are(|unit| unit.enabled));
        Some((service, ServiceState { active, enabled, unit_path }))
    };
    Ok(Service::ALL.into_iter().filter_map(state).collect())
}

/// The rest of the first line that starts with `label`.
fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label))
}

fn field<'a>(text: &'a str, label: &str, index: usize) -> Option<&'a str> {
    after(text, label)?.split_whitespace().nth(index)
}

/// Where the operator's session has reached this host.
pub fn ssh_address() -> Option<std::net::IpAddr> {
    network::own_end(&std::env::var("SSH_CONNECTION").ok()?)
}
