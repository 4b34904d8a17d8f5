//! etcd as kubeadm or kubespray laid it out: a member's files stay its own, and a joiner's come from a peer.

use std::collections::BTreeMap;

use quorate_model::base::{Authority, Code, Credential, File, Finding, NodeName, Profile, Service, Storage, list};
use quorate_model::cluster::{EtcdLayout, Settings, Tuning};
use quorate_model::observed::installation::edit::Changes;
use quorate_model::observed::installation::etcd_image;
use quorate_model::observed::{EtcdMember, KeyPair, STOPPED_ETCD_MANIFEST};

use super::images::lacking;
use super::{Action, Inputs, Target};
use crate::render::change::FileChange;
use crate::render::{self, etcd_flags};

/// What differs from one member to the next, or matters only at the first start.
const OWN_FLAG_PARTS: [&str; 6] = ["name", "-urls", "-file", "initial-cluster", "instance-id", "force-new-cluster"];

fn member<'a>(target: &Target<'a>) -> Option<&'a EtcdMember> {
    target.facts.installation.etcd.as_ref()
}

/// The changes to the files of a member that has joined.
pub fn staying(inputs: &Inputs, target: &Target) -> Vec<FileChange> {
    if inputs.cluster.settings.etcd_layout == EtcdLayout::Quorate {
        return target.changes(target.desired.services.get(&Service::Etcd).into_iter().flatten());
    }
    let change = |member: &EtcdMember| {
        let (flags, env) = tuning(inputs, member);
        let image = new_image(inputs, member);
        let after = member
            .edited(&flags, &env, image.as_deref())
            .filter(|_| !flags.is_empty() || !env.is_empty() || image.is_some())?;
        Some(FileChange { before: member.settings_file(), after })
    };
    member(target).and_then(change).into_iter().collect()
}

/// The image to which a static pod moves for `etcd.version`: from its own repository, with a tag of the same form.
pub(super) fn new_image(inputs: &Inputs, member: &EtcdMember) -> Option<String> {
    let (old, new) = (inputs.observed.running()?.settings.versions.etcd, inputs.cluster.settings.versions.etcd);
    member.manifest().filter(|_| old != new && member.version != Some(new)).map(|pod| etcd_image(new, &pod.image))
}

/// Loads that image before the member stops.
pub fn load_new_image(inputs: &Inputs, target: &Target) -> Option<Action> {
    load_image(inputs, target, &new_image(inputs, member(target)?)?)
}

/// What the cluster file asks of etcd, and Quorate can do only in its own layout.
pub fn unusable_settings(inputs: &Inputs) -> Option<Finding> {
    let Settings { etcd_layout: layout, tuning, .. } = &inputs.cluster.settings;
    let of_etcd = |own: &Settings| (own.versions.etcd, own.tuning.etcd.clone(), own.tuning.etcd_limits.clone());
    if *layout == EtcdLayout::Other
        && of_etcd(&inputs.observed.running()?.settings) != of_etcd(&inputs.cluster.settings)
    {
        let message = "this cluster's etcd is a service of its own, so Quorate cannot change its version or settings";
        let fix = "leave the `etcd` section as `quorate adopt` prints it, and make the change on the members";
        return Some(Code::SettingFixed.error(message, fix));
    }
    let message = format!("etcd runs as {layout} in this cluster, so Quorate cannot give it etcd.files");
    let fix = "take etcd.files out of the cluster file, and put the files on the members yourself";
    (*layout != EtcdLayout::Quorate && !tuning.etcd.files.is_empty()).then(|| Code::EtcdFilesTheirs.error(message, fix))
}

/// Where the cluster file differs from a member: what it sets, and what it no longer sets.
pub(super) fn tuning(inputs: &Inputs, member: &EtcdMember) -> (Changes, Changes) {
    let none = Tuning::default();
    let before = inputs.observed.running().map_or(&none, |claim| &claim.settings.tuning);
    let wanted = &inputs.cluster.settings.tuning;
    let flags = |tuning: &Tuning| tuning.etcd_limits.clone().into_iter().chain(tuning.etcd.args.clone()).collect();
    let env = member.env.iter().map(|(name, value)| (name.clone(), value.expose().to_owned())).collect();
    let (old, new) =
        (inputs.observed.running().map(|claim| claim.settings.versions.etcd), inputs.cluster.settings.versions.etcd);
    let moves = old.is_some_and(|old| old.line() != new.line());
    let mut changes = if moves { etcd_flags::modernised(&member.flags, new) } else { Changes::new() };
    changes.extend(differences(&flags(before), &flags(wanted), &member.flags));
    (changes, differences(&before.etcd.env, &wanted.etcd.env, &env))
}

type Values = BTreeMap<String, String>;

fn differences(before: &Values, wanted: &Values, actual: &Values) -> Changes {
    let names = before.keys().chain(wanted.keys()).filter(|name| wanted.get(*name) != actual.get(*name));
    names.map(|name| (name.clone(), wanted.get(name).cloned())).collect()
}

/// What a joiner needs before its member can start, beyond what every host gets.
#[derive(Default)]
pub struct Joining {
    pub files: Vec<FileChange>,
    pub image: Option<Action>,
}

pub fn joining(inputs: &Inputs, target: &Target, voters: &[&Target]) -> Result<Joining, Finding> {
    let (layout, name) = (inputs.cluster.settings.etcd_layout, target.name());
    if layout == EtcdLayout::Quorate {
        return Ok(Joining { files: staying(inputs, target), image: None });
    }
    if layout == EtcdLayout::Kubeadm && !target.host.is_node() {
        let message = format!("etcd runs as {layout} in this cluster, and {name} would have no kubelet");
        return Err(cannot_grow(name, message, "give it the role control-plane or worker too"));
    }
    let peer = model(inputs, name, voters)?;
    // After a recovery or a failed attempt of another tool, the host's own files are the better guide.
    let is_fit = |own: &&EtcdMember| {
        let is_rendered = own.settings_file().is_some_and(|file| target.facts.owns_file(&file.path))
            || target.facts.owns_file(STOPPED_ETCD_MANIFEST);
        let is_alike = own.layout == layout && own.version == peer.version && own.client.is_some();
        is_alike && !is_rendered && own.peer_urls() == [target.host.addresses.peer_url().as_str()]
    };
    let files = match member(target).filter(is_fit) {
        Some(_) => staying(inputs, target),
        None => {
            let own = member(target).and_then(EtcdMember::settings_file);
            let change = |after: File| FileChange { before: own.clone().filter(|own| own.path == after.path), after };
            render::inherited_etcd(target.host, peer, &tuning(inputs, peer)).into_iter().map(change).collect()
        }
    };
    Ok(Joining { files, image: peer.manifest().and_then(|pod| load_image(inputs, target, &pod.image)) })
}

pub fn cannot_grow(host: &NodeName, message: String, fix: &str) -> Finding {
    Code::EtcdCannotGrow.error(message, fix).on(host)
}

/// The member whose settings a joiner takes. All voters must agree on them.
fn model<'a>(inputs: &Inputs, joiner: &NodeName, voters: &[&Target<'a>]) -> Result<&'a EtcdMember, Finding> {
    let layout = inputs.cluster.settings.etcd_layout;
    let peers =
        voters.iter().filter_map(|target| Some((target.name(), member(target).filter(|own| own.layout == layout)?)));
    let peers: Vec<(&NodeName, &EtcdMember)> = peers.collect();
    let Some(&(first, model)) = peers.first() else {
        let message = format!("no voter that answers runs {layout}, so {joiner} has no settings to inherit");
        return Err(cannot_grow(joiner, message, "list the hosts of etcd's members, and let one answer"));
    };
    let obstacles = render::etcd_obstacles(model);
    if !obstacles.is_empty() {
        let message = format!("etcd on {first} has {}, which {joiner} cannot inherit", list(obstacles));
        return Err(cannot_grow(joiner, message, "do without that setting, or add the member by hand"));
    }
    let shared = |member: &EtcdMember| {
        let mut flags = member.flags.clone();
        flags.extend(tuning(inputs, member).0.into_iter().map(|(flag, value)| (flag, value.unwrap_or_default())));
        flags.retain(|flag, value| !value.is_empty() && !OWN_FLAG_PARTS.iter().any(|part| flag.contains(part)));
        flags
    };
    let wanted = shared(model);
    for &(other, member) in &peers[1..] {
        let own = shared(member);
        let differing = differences(&own, &wanted, &own);
        if !differing.is_empty() {
            let message = format!("etcd on {first} and {other} differs, so it is unclear what {joiner} should inherit");
            let fix = "set those flags under etcd.args, which makes them the same on all members";
            let flags = differing.into_keys().map(|flag| format!("--{flag} differs"));
            return Err(Code::EtcdMembersDiffer.error(message, fix).on(first).on(other).details(flags));
        }
    }
    Ok(model)
}

/// Another runtime than containerd is left to pull it when the pod starts.
fn load_image(inputs: &Inputs, target: &Target, image: &str) -> Option<Action> {
    let (archives, pulls) = lacking(inputs, target, image);
    let is_containerd = target.facts.installation.runtime.as_ref().is_none_or(|runtime| runtime.name == "containerd");
    let is_due = is_containerd && (!archives.is_empty() || !pulls.is_empty());
    is_due.then_some(Action::LoadImages { arch: target.host.platform.arch, archives, pulls })
}

/// A joiner checks a member's certificate against the address that its connections come from, which another tool
/// need not have thought of. The certificate keeps its key and all its names.
pub fn widened_certificate(target: &Target) -> Option<Credential> {
    let (pair, issued) = (member(target)?.peer.as_ref()?, &target.contents.keys.etcd_peer.as_ref()?.profile);
    let stem = pair.certificate.trim_end_matches(".crt").to_owned();
    // A certificate that names nothing passes from anywhere.
    let is_enough = issued.addresses.is_superset(&target.host.sources)
        || (issued.addresses.is_empty() && issued.dns_names.is_empty());
    let profile =
        Profile { addresses: &issued.addresses | &target.host.sources, server: true, client: true, ..issued.clone() };
    (!is_enough && KeyPair::at(&stem) == *pair).then(|| Credential {
        name: "etcd-peer".into(),
        authority: Authority::Etcd,
        profile,
        storage: Storage::Pair { stem },
    })
}
