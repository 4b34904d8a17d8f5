//! Each host's name, roles, addresses, labels and taints.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use quorate_model::base::{Code, NodeName, Role};
use quorate_model::spec::{HostSpec, Origin, Taint, TaintEffect};
use serde_json::Value as Json;

use super::groups::{CONTROL_PLANE, Scope};
use super::kind::Kind;
use super::reader::{Reader, Setting, ask};
use super::report::Outcome;
use super::ssh::Logins;
use super::table::ROWS;
use crate::error::{Place, Result, quoted};
use crate::inventory::{ALL, HostId};

fn origin(key: &str, place: &Place) -> Origin {
    Origin { file: place.file.to_string(), line: place.line, key: key.to_owned() }
}

pub fn map(reader: &mut Reader) -> Result<Vec<HostSpec>> {
    let (members, evaluator) = (reader.members.clone(), reader.evaluator.clone());
    let inventory = &evaluator.variables.inventory;
    let group = &inventory.groups[inventory.group_id(CONTROL_PLANE).unwrap_or(ALL)];
    reader.origins.0.insert("hosts".to_owned(), origin("the inventory", &group.place));
    let etcd = if etcd_is_stacked(reader) { &members.control_planes } else { &members.etcd };
    let mut roles = vec![BTreeSet::new(); inventory.hosts.len()];
    for (role, hosts) in
        [(Role::ControlPlane, &members.control_planes), (Role::Etcd, etcd), (Role::Worker, &members.workers)]
    {
        hosts.iter().for_each(|&host| roles[host].extend([role]));
    }
    let logins = Logins::new(reader);
    let kubelet_rows = Vec::from_iter(ROWS.iter().filter(|row| super::settings::is_per_host(reader, row)));
    let (mut hosts, mut uses, mut two_addresses) = (Vec::new(), HashMap::new(), Vec::new());
    for &id in &members.all {
        let (name, named_at) = name(reader, id)?;
        let count: &mut usize = uses.entry(name.clone()).or_default();
        *count += 1;
        let suffix = if *count == 1 { String::new() } else { format!("#{count}") };
        reader.origins.0.insert(format!("hosts.{name}{suffix}.name"), named_at);
        reader.current = Some(name.clone());
        let (address, advertise) = addresses(reader, id);
        let secondary_address = super::families::secondary_address(reader, id);
        let roles = std::mem::take(&mut roles[id]);
        let (labels, taints) =
            if roles == [Role::Etcd].into() { (None, None) } else { (labels(reader, id), taints(reader, id)) };
        if address.is_some() && advertise.is_some() && roles.contains(&Role::Etcd) {
            two_addresses.push(name.clone());
        }
        let kubelet = match roles == [Role::Etcd].into() {
            true => Default::default(),
            false => super::settings::kubelet_of(reader, id, &kubelet_rows, roles.contains(&Role::Worker)),
        };
        let mut ssh = logins.of(reader, id);
        ssh.host.take_if(|target| *target == address.map_or_else(|| name.to_string(), |address| address.to_string()));
        hosts.push(HostSpec {
            containerd: Default::default(),
            files: None,
            hooks: None,
            sysctls: None,
            kernel_modules: None,
            name,
            roles,
            ssh,
            address,
            advertise,
            secondary_address,
            groups: None,
            kubelet,
            labels,
            taints,
            waive: None,
        });
        reader.current = None;
    }
    super::traps::two_addresses(reader, &two_addresses);
    Ok(hosts)
}

/// With etcd left to kubeadm, kubespray runs it on the control planes, whatever the `etcd` group holds.
fn etcd_is_stacked(reader: &mut Reader) -> bool {
    let kind = reader.shared(Scope::Etcd, ask("etcd_deployment_type", Kind::Text, ""));
    kind.iter().for_each(|kind| reader.settle(kind, Outcome::NotNeeded, "a new cluster runs etcd as a systemd unit"));
    let by_kubeadm =
        kind.filter(|kind| kind.text() == "kubeadm").or(reader.on(Scope::Etcd, "etcd_kubeadm_enabled", ""));
    by_kubeadm.inspect(|setting| reader.settle(setting, Outcome::Carried, "hosts[].roles")).is_some()
}

fn name(reader: &mut Reader, id: HostId) -> Result<(NodeName, Origin)> {
    const WANTED: &str = "at most 63 letters, digits, '-' and '.', with a letter or digit at each end";
    if let Some(setting) = reader.on_host(id, ask("kube_override_hostname", Kind::Text, "")) {
        match setting.text().parse() {
            Ok(name) => {
                reader.settle(&setting, Outcome::Carried, "hosts[].name");
                return Ok((name, setting.source.origin()));
            }
            Err(_) => reader.invalid(&setting, WANTED, ""),
        }
    }
    let host = &reader.evaluator.variables.inventory.hosts[id];
    let name = host.name.parse().map_err(|_| {
        let fix = format!("rename the host, or set its kube_override_hostname: {WANTED}");
        host.place.error(format!("{} cannot be the name of a Node", quoted(&host.name)), fix)
    })?;
    Ok((name, origin(&host.name, &host.place)))
}

fn read(reader: &mut Reader, id: HostId, name: &str, kind: Kind, field: &str) -> Option<Setting> {
    reader.is_written(name).then(|| reader.host_path(field)).and_then(|path| reader.on_host(id, ask(name, kind, &path)))
}

fn addresses(reader: &mut Reader, id: HostId) -> (Option<IpAddr>, Option<IpAddr>) {
    let [own, dialled] = super::families::address_variables(reader);
    let ip = read(reader, id, own, Kind::Address, "address").inspect(|ip| reader.carry_on_host(ip, "address"));
    let address = ip.and_then(|ip| ip.text().parse().ok());
    let access = read(reader, id, dialled, Kind::Address, "advertise");
    let advertise =
        access.as_ref().and_then(|access| access.text().parse().ok()).filter(|&found| Some(found) != address);
    match access {
        Some(access) if advertise.is_some() => reader.carry_on_host(&access, "advertise"),
        Some(access) => reader.settle(&access, Outcome::NotNeeded, "it is the same as ip"),
        None => {}
    }
    for (name, same) in [("etcd_address", address), ("etcd_access_address", advertise.or(address))] {
        let Some(setting) = read(reader, id, name, Kind::Address, "address") else { continue };
        if setting.text().parse().ok() == same {
            reader.settle(&setting, Outcome::NotNeeded, "it is the host's own address");
        } else {
            let message =
                format!("{} gives etcd another address than the host's, and Quorate has one for both", setting.source);
            let fix = "remove it, and put the address in `ip` or `access_ip`";
            reader.refuse(&setting, Code::SettingUnsupported.error(message, fix), "");
        }
    }
    (address, advertise)
}

fn labels(reader: &mut Reader, id: HostId) -> Option<BTreeMap<String, String>> {
    let setting = read(reader, id, "node_labels", Kind::Mapping, "labels")?;
    let label = |(key, value): (&String, &Json)| match value {
        // kubespray prints them as Python does, and selectors match on that spelling.
        Json::Bool(switch) => Some((key.clone(), if *switch { "True" } else { "False" }.to_owned())),
        Json::Null => Some((key.clone(), "None".to_owned())),
        _ => Some((key.clone(), crate::value::scalar_text(value)?)),
    };
    let labels: Option<BTreeMap<_, _>> = setting.value.as_object()?.iter().map(label).collect();
    match &labels {
        None => reader.invalid(&setting, Kind::Flags.wanted(), &reader.host_path("labels")),
        Some(labels) => {
            labels.keys().for_each(|key| reader.host_origin(&format!("labels.{key}"), setting.source.origin()));
            reader.carry_on_host(&setting, "labels");
        }
    }
    labels
}

fn taints(reader: &mut Reader, id: HostId) -> Option<Vec<Taint>> {
    let setting = read(reader, id, "node_taints", Kind::Texts, "taints")?;
    let taints: Option<Vec<_>> = setting.value.as_array()?.iter().map(|text| taint(text.as_str()?)).collect();
    match taints {
        None => reader.invalid(&setting, "a list such as [key=value:NoSchedule]", &reader.host_path("taints")),
        Some(_) => reader.carry_on_host(&setting, "taints"),
    }
    taints
}

fn taint(text: &str) -> Option<Taint> {
    let (pair, effect) = text.rsplit_once(':')?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    let effect: TaintEffect = serde_json::from_value(effect.into()).ok()?;
    Some(Taint { key: key.to_owned(), value: (!value.is_empty()).then(|| value.to_owned()), effect })
}
