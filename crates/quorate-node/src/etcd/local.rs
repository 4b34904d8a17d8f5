//! Where and how this host's member is installed. None of it needs a record.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use quorate_model::base::{ETCD_DATA_DIR, is_loopback};
use quorate_model::cluster::{Addresses, EtcdLayout};
use quorate_model::observed::EtcdMember;
use quorate_model::observed::installation::{host_of, port_of};

use crate::sys::installed::{member, record};
use crate::sys::state::HostState;

pub fn require(state: &HostState) -> Result<EtcdMember> {
    member(state).context("etcd is not installed on this host")
}

/// Where nothing is installed, the usual place: data that is left there still counts.
pub fn data_dir(state: &HostState) -> String {
    data_dir_of(member(state).as_ref())
}

pub fn data_dir_of(member: Option<&EtcdMember>) -> String {
    member.map_or(ETCD_DATA_DIR, |member| &member.data_dir).to_owned()
}

/// Whether Quorate wrote the member's files, and so may stop it and remove its data in a reset.
pub fn is_own(state: &HostState, member: &EtcdMember) -> bool {
    let owns = |path: &str| record(state).is_some_and(|record| record.owned.files.contains(path));
    member.layout == EtcdLayout::Quorate || member.settings_file().is_some_and(|file| owns(&file.path))
}

/// One way to reach a listener from its own host.
#[derive(Clone, Debug, PartialEq)]
pub struct Listener {
    pub socket: SocketAddr,
    pub has_tls: bool,
    /// What its certificate is sure to name.
    pub name: String,
}

impl Listener {
    pub fn for_clients(member: &EtcdMember) -> Option<Self> {
        let mut listener = Self::of(member.urls("listen-client-urls"), true)?;
        // The tools that Quorate knows put loopback in the certificate.
        if member.layout == EtcdLayout::Other {
            listener.name = member.client_urls().first().map_or(listener.name, |url| host_of(url).to_owned());
        }
        Some(listener)
    }

    pub fn for_peers(member: &EtcdMember) -> Option<Self> {
        let mut listener = Self::of(member.urls("listen-peer-urls"), false)?;
        let advertised = member.peer_urls().first().and_then(|url| host_of(url).parse::<IpAddr>().ok());
        if let Some(own) = advertised.filter(|own| listener.socket.ip().is_loopback() && is_local(*own)) {
            listener.socket.set_ip(own);
        }
        Some(listener)
    }

    /// A listener on all addresses counts as one on loopback.
    fn of(urls: Vec<&str>, prefer_loopback: bool) -> Option<Self> {
        let listener = |url: &str| {
            let address = match host_of(url) {
                "0.0.0.0" | "::" | "localhost" => Ipv4Addr::LOCALHOST.into(),
                host => host.parse().ok()?,
            };
            let socket = SocketAddr::new(address, port_of(url)?);
            Some(Self { socket, has_tls: url.starts_with("https"), name: address.to_string() })
        };
        urls.into_iter().filter_map(listener).min_by_key(|one| is_loopback(&one.name) != prefer_loopback)
    }
}

fn is_local(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// Where the member listens for its peers, and where they dial it.
pub fn addresses(state: &HostState, member: &EtcdMember) -> Result<Addresses> {
    if let Some(record) = record(state).filter(|_| member.layout == EtcdLayout::Quorate) {
        return Ok(record.claim.addresses);
    }
    let address = Listener::for_peers(member).context("etcd's settings give no address for its peers")?.socket.ip();
    let advertise = member.peer_urls().first().and_then(|url| host_of(url).parse().ok()).unwrap_or(address);
    Ok(Addresses { advertise, nat: !is_local(advertise), ..Addresses::plain(address) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_reached_on_loopback_only_if_it_listens_there() {
        let reach =
            |urls: &str, loopback| Listener::of(urls.split(',').collect(), loopback).unwrap().socket.to_string();
        assert_eq!(reach("https://10.0.0.1:2379,https://127.0.0.1:2379", true), "127.0.0.1:2379");
        assert_eq!(reach("https://127.0.0.1:2380,https://[fd00::1]:2380", false), "[fd00::1]:2380");
        assert_eq!(reach("https://10.0.0.1:12379", true), "10.0.0.1:12379");
        assert_eq!(reach("http://0.0.0.0:2379", true), "127.0.0.1:2379");
    }
}
