//! Where this host keeps its authorities. Only etcd's differs from one layout to the next.

use quorate_model::base::{Authority, PKI_DIR};
use quorate_model::cluster::EtcdLayout;
use quorate_model::observed::KeyPair;
use quorate_model::observed::installation::etcd::etcd_authority;

use crate::sys::installed;
use crate::sys::state::HostState;

pub(super) fn authority(state: &HostState, authority: Authority) -> KeyPair {
    if authority != Authority::Etcd {
        return KeyPair::at(&format!("{PKI_DIR}/{}", authority.stem()));
    }
    let layout = installed::record(state).map(|record| record.claim.settings.etcd_layout);
    if layout == Some(EtcdLayout::Quorate) {
        return etcd_authority(EtcdLayout::Quorate);
    }
    let exists = |pair: &KeyPair| state.path(&pair.certificate).exists();
    let installed =
        installed::member(state).and_then(|member| member.ca).map(|ca| KeyPair::at(ca.trim_end_matches(".crt")));
    let usual = layout.into_iter().chain([EtcdLayout::Kubeadm, EtcdLayout::Kubespray]).map(etcd_authority);
    installed.into_iter().chain(usual).find(exists).unwrap_or_else(|| etcd_authority(layout.unwrap_or_default()))
}

/// For one of [`quorate_model::base::layout::SHARED_KEYS`].
pub(super) fn shared(state: &HostState, name: &str) -> String {
    match name {
        "etcd/ca.crt" => authority(state, Authority::Etcd).certificate,
        "etcd/ca.key" => authority(state, Authority::Etcd).key,
        _ => format!("{PKI_DIR}/{name}"),
    }
}
