//! `status` on one screen of 80 columns and 24 lines, however many hosts there are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use quorate_model::base::text::span;
use quorate_model::base::{Role, counted, joined, list, megabytes};
use quorate_model::observed::Standing;
use quorate_planner::diagnose::overview::{HostStatus, MemberStatus, Overview};

use super::style::{Style, Tone};

/// What the hosts and etcd's members share, beside the headings and the closing lines.
const ROWS: usize = 12;
/// Of the add-ons that are named.
const MOST_ADDONS: usize = 4;
const NOTICE: i64 = 30 * 86_400;

pub fn text(overview: &Overview, now: i64, style: Style) -> String {
    let Overview { name, hosts, etcd, .. } = overview;
    // A node that has just died is still Ready.
    let ready = hosts.iter().filter(|host| host.ready && host.reachable).count();
    let ready = format!("{ready} of {} ready", counted(hosts.len(), "host"));
    let title = match (overview.kubernetes, overview.upgrading_to) {
        (Some(version), None) => format!("Kubernetes {version}, {ready}"),
        (Some(old), Some(new)) => format!("Kubernetes {old}, halfway to {new}, {ready}"),
        (None, _) => "no control plane that answers belongs to a cluster".to_owned(),
    };
    let id = overview.id.as_ref().map(|id| format!(" ({id})")).unwrap_or_default();
    let mut text = style.wrapped(&style.paint(&format!("{name}{id}: "), Tone::Strong), &title, "  ") + "\n";
    text += &host_table(hosts, ROWS.saturating_sub(etcd.members.len()).max(4), style);
    if !etcd.members.is_empty() {
        let header = ["MEMBER", "ID", "ROLE", "STATE", "LAG", "DATABASE", "VERSION"];
        let rows: Vec<_> = etcd.members.iter().map(member_row).collect();
        text += &format!("\n{}\n", style.table(&header, &rows, &[1, 6]));
        text += &style.line(&format!("etcd has {}.", etcd.quorum));
    }
    for alarm in &etcd.alarms {
        text += &(style.paint(&format!("etcd has raised its {alarm} alarm. See `quorate doctor`."), Tone::Bad) + "\n");
    }
    text += &match (&overview.virtual_ip, &overview.endpoint) {
        (Some(held), _) if held.holders.len() == 1 => {
            style.line(&format!("{} holds the virtual IP {}.", list(&held.holders), held.address))
        }
        (Some(held), _) if held.routed && !held.holders.is_empty() => {
            style.line(&format!("{} announce the virtual IP {} by BGP.", list(&held.holders), held.address))
        }
        (Some(held), _) => {
            let holders = if held.holders.is_empty() { "no host that answers".to_owned() } else { list(&held.holders) };
            style.wrapped(
                &style.paint(&format!("The virtual IP {} is on ", held.address), Tone::Bad),
                &(holders + "."),
                "  ",
            )
        }
        (None, Some(endpoint)) => style.line(&format!("The endpoint is {endpoint}.")),
        (None, None) => String::new(),
    };
    if !overview.versions.is_empty() {
        let named = overview.versions.iter().map(|(package, all)| format!("{package} {}", list(all.iter().take(3))));
        text += &style.wrapped("Versions: ", &format!("{}.", Vec::from_iter(named).join("; ")), "  ");
    }
    text += &addons(&overview.addons, style);
    if let Some(expiry) = &overview.next_expiry {
        let file = expiry.path.trim_start_matches("/etc/kubernetes/").trim_start_matches("/var/lib/kubelet/pki/");
        let (when, tone) = match expiry.not_after - now {
            left @ ..0 => (format!("A certificate expired {} ago", span(left)), Tone::Bad),
            left => (
                format!("Next certificate to expire, in {}", span(left)),
                if left < NOTICE { Tone::Doubtful } else { Tone::Plain },
            ),
        };
        text += &style.wrapped(&style.paint(&format!("{when}: "), tone), &format!("{file} on {}.", expiry.host), "  ");
    }
    if let Some(last) = &overview.last_backup {
        text +=
            &style.line(&format!("The last good backup was taken {} ago, on {}.", span(now - last.taken), last.host));
        let proved = last
            .proved
            .map_or("None has been verified".to_owned(), |time| format!("One was verified {} ago", span(now - time)));
        let left = last.left_hosts.map_or("none leaves the hosts: set `backups.s3`".to_owned(), |time| {
            format!("one left the hosts {} ago", span(now - time))
        });
        text += &style.line(&format!("{proved}, and {left}."));
    }
    text
}

/// The unfinished ones come first.
fn addons(all: &[Standing], style: Style) -> String {
    let mut sorted: Vec<&Standing> = all.iter().collect();
    sorted.sort_by_key(|addon| addon.finished);
    let Some(first) = sorted.first() else { return String::new() };
    let named = sorted.iter().take(MOST_ADDONS).map(|addon| match addon.finished {
        true => addon.name.clone(),
        false => format!("{} ({})", addon.name, addon.trouble()),
    });
    let more = (all.len() > MOST_ADDONS).then(|| format!("{} more", all.len() - MOST_ADDONS));
    let head = style.paint("Add-ons: ", if first.finished { Tone::Plain } else { Tone::Doubtful });
    style.wrapped(&head, &format!("{}.", list(named.chain(more))), "  ")
}

fn plain(value: Option<impl ToString>) -> (String, Tone) {
    (value.map_or_else(|| "-".to_owned(), |value| value.to_string()), Tone::Plain)
}

fn judged(text: &str, is_well: bool) -> (String, Tone) {
    (text.to_owned(), if is_well { Tone::Good } else { Tone::Bad })
}

/// Where there are too many, the control planes and the hosts in trouble get a row, and the rest are counted.
fn host_table(hosts: &[HostStatus], most: usize, style: Style) -> String {
    let mut shown: Vec<(usize, &HostStatus)> = hosts.iter().enumerate().collect();
    let mut rest = Vec::new();
    if shown.len() > most {
        let weight = |host: &HostStatus| (host.roles != [Role::Worker], host.state != "Ready");
        shown.sort_by_key(|(_, host)| Reverse(weight(host)));
        let notable = shown.iter().filter(|(_, host)| weight(host) != (false, false)).count();
        rest = shown.split_off(notable.min(most - 1));
        shown.sort_by_key(|(index, _)| *index);
    }
    let row = |(_, host): &(usize, &HostStatus)| {
        let tone = match host.state {
            "Ready" => Tone::Good,
            "unreachable" | "NotReady" => Tone::Bad,
            _ => Tone::Doubtful,
        };
        vec![
            plain(Some(&host.name)),
            plain(Some(joined(&host.roles))),
            plain(host.address),
            (host.state.to_owned(), tone),
            (host.api_server_ready.filter(|_| host.reachable))
                .map_or(plain(None::<&str>), |ready| judged(if ready { "ready" } else { "down" }, ready)),
            plain(host.version.as_ref()),
        ]
    };
    let rows: Vec<_> = shown.iter().map(row).collect();
    let table = style.table(&["HOST", "ROLES", "ADDRESS", "STATE", "API", "VERSION"], &rows, &[2]);
    let mut groups: BTreeMap<(&str, Option<&String>), usize> = BTreeMap::new();
    rest.iter().for_each(|(_, host)| *groups.entry((host.state, host.version.as_ref())).or_default() += 1);
    let group = |((state, version), count): ((&str, Option<&String>), usize)| {
        format!("{count} {state}{}", version.map(|version| format!(" at {version}")).unwrap_or_default())
    };
    match rest.len() {
        0 => table,
        more => table + &style.line(&format!("and {more} more: {}", list(groups.into_iter().map(group)))),
    }
}

fn member_row(member: &MemberStatus) -> Vec<(String, Tone)> {
    let role = match (member.leader, member.learner) {
        (true, _) => "leader",
        (false, true) => "learner",
        (false, false) => "voter",
    };
    vec![
        plain(Some(if member.name.is_empty() { "(never started)" } else { &member.name })),
        plain(Some(&member.id)),
        plain(Some(role)),
        judged(if member.healthy { "healthy" } else { "down" }, member.healthy),
        plain(member.lag),
        plain(member.database_bytes.map(megabytes)),
        plain(member.version),
    ]
}
