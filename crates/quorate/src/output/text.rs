//! Plans and tables as text that reads well without colour.

use quorate_model::base::MOST_SHOWN;
use quorate_model::cluster::pod_network::PodLink;
use quorate_model::cluster::pod_network::TUNNEL_PORT;
use quorate_model::cluster::pod_network::tunnel_mtu;
use quorate_planner::render::change::FileChange;
use std::collections::{BTreeMap, BTreeSet};

pub use quorate_model::base::counted;
use quorate_model::base::{NodeName, joined, list};
use quorate_model::cluster::Cluster;
use quorate_planner::plan::verify::Verified;
use quorate_planner::plan::{Plan, Step};

use super::style::Style;

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// Each host's address, and why it has that one. On a narrow screen the reasons follow the table.
pub fn addresses(cluster: &Cluster, reasons: &BTreeMap<NodeName, String>, style: Style) -> String {
    let rows = cluster.hosts.values().map(|host| {
        let own = host.addresses;
        let address = match (own.address == own.advertise, own.nat) {
            (true, _) => own.address.to_string(),
            (false, false) => format!("{}, dialled as {}", own.address, own.advertise),
            (false, true) => format!("{}, dialled as {} (NAT)", own.address, own.advertise),
        };
        [host.name.to_string(), joined(&host.roles), address, reasons.get(&host.name).cloned().unwrap_or_default()]
    });
    let wide = table(["HOST", "ROLES", "ADDRESS", "WHY"], rows.clone());
    if style.columns.is_none_or(|columns| wide.lines().all(|line| line.chars().count() <= columns)) {
        return wide;
    }
    let mut by_reason: BTreeMap<&String, Vec<&NodeName>> = BTreeMap::new();
    reasons.iter().for_each(|(host, why)| by_reason.entry(why).or_default().push(host));
    let mut groups = Vec::from_iter(by_reason);
    groups.sort_by_key(|(_, hosts)| hosts[0]);
    let narrow = table(["HOST", "ROLES", "ADDRESS"], rows.map(|[host, roles, address, _]| [host, roles, address]));
    groups.iter().fold(narrow, |text, (why, hosts)| text + &style.line(&format!("{}: {why}", list(hosts))))
}

/// A diff is shown at its first step only.
pub fn steps(plan: &Plan) -> String {
    let width = plan.steps.iter().filter_map(|step| Some(step.host.as_ref()?.as_str().len())).max().unwrap_or(1);
    let mut shown = BTreeMap::new();
    let one = |step: &Step| {
        let host = step.host.as_ref().map_or("-", NodeName::as_str);
        let mut text = format!("{:>4}  {host:width$}  {}\n", step.id, step.action.summary());
        let mut under = |line: &str| text += &format!("{:indent$}{line}\n", "", indent = width + 10);
        for change @ FileChange { before, after } in step.action.files() {
            let path = &after.path;
            if before.is_none() || after.is_private() {
                under(&format!("{} {path}", if before.is_some() { "change" } else { "create" }));
                continue;
            }
            // The lines around a change may have the host's address.
            let diff = change.diff();
            let changed: Vec<String> =
                diff.lines().filter(|line| line.starts_with(['+', '-'])).map(Into::into).collect();
            match *shown.entry((path.clone(), changed)).or_insert(step.id) {
                first if first != step.id => under(&format!("change {path}, as in step {first}")),
                _ => {
                    under(&format!("change {path}"));
                    diff.lines().for_each(|line| under(&format!("  {line}")));
                }
            }
        }
        step.objects.iter().for_each(|object| under(object));
        step.quorum.iter().for_each(|quorum| under(&format!("etcd: {quorum}")));
        text
    };
    plan.steps.iter().map(one).collect()
}

/// How many steps there are, and what they restart.
pub fn outline(plan: &Plan) -> String {
    let hosts = BTreeSet::from_iter(plan.steps.iter().filter_map(|step| step.host.as_ref()));
    let restarted = BTreeSet::from_iter(plan.steps.iter().filter_map(|step| step.action.restarts()));
    let hosts = if hosts.is_empty() { String::new() } else { format!(" on {}", counted(hosts.len(), "host")) };
    let restarts = if restarted.is_empty() { String::new() } else { format!(", restarting {}", list(restarted)) };
    match plan.steps.len() {
        0 => String::new(),
        steps => format!("{}{hosts}{restarts}.\n", counted(steps, "step")),
    }
}

/// All that users will notice.
pub fn summary(plan: &Verified) -> String {
    let mut text = String::from(if plan.steps.is_empty() { "Nothing to do.\n" } else { "" });
    if plan.partial {
        text += "The rest is planned once these are done.\n";
    }
    text.extend(plan.disruptions().into_iter().map(|disruption| format!("Disruption: {disruption}\n")));
    text.extend(plan.steps.iter().flat_map(|step| &step.deletes).map(|what| format!("Deletes: {what}\n")));
    text.extend(plan.losses().map(|loss| format!("Data loss, only with --confirm: {loss}\n")));
    text.extend((!plan.steps.is_empty()).then(|| format!("Verified: {}.\n", plan.proof)));
    text
}

/// Where the `direct` network has plain routes, and where tunnels.
pub fn pod_links(cluster: &Cluster) -> String {
    let mut by_link: BTreeMap<PodLink, Vec<&NodeName>> = BTreeMap::new();
    cluster
        .nodes()
        .for_each(|host| host.pod_link.into_iter().for_each(|link| by_link.entry(link).or_default().push(&host.name)));
    by_link.retain(|link, hosts| *link != PodLink::None && hosts.len() > 1);
    let Some(mtu) = cluster.settings.addons.mtu.filter(|_| cluster.has_tunnels()) else {
        return by_link.keys().map(|link| format!("Pods use plain routes on {link}.\n")).collect();
    };
    let plain: String = by_link
        .into_values()
        .map(|hosts| {
            format!(
                "plain routes among {}, ",
                if hosts.len() > MOST_SHOWN { counted(hosts.len(), "node") } else { list(hosts) }
            )
        })
        .collect();
    let (rest, mtu) =
        (if plain.is_empty() { "" } else { "and elsewhere " }, tunnel_mtu(mtu, cluster.settings.pods.addr()));
    format!("Pods use {plain}{rest}VXLAN on {TUNNEL_PORT}/udp, with an MTU of {mtu}.\n")
}
