//! The units of Quorate's own daemon.

use super::unit::{lasting_service, limits, unit_file};
use crate::cluster::Host;
use crate::file::File;
use crate::layout::{BALANCER_PORT, DAEMON};

pub(super) fn files(host: &Host) -> Vec<File> {
    // systemd keeps the socket, so connections wait while the daemon restarts. With a trigger limit it would close it.
    let socket = format!(
        "[Unit]\nDescription=Quorate's balancer for the Kubernetes API\n\n\
         [Socket]\nListenStream=127.0.0.1:{BALANCER_PORT}\nNoDelay=true\nTriggerLimitIntervalSec=0\n\n\
         [Install]\nWantedBy=sockets.target\n"
    );
    // etcd starts only once the host has asked whether the cluster has gone on without it.
    let order = "Requires=quorate.socket\nWants=network-online.target\nAfter=quorate.socket network-online.target\nBefore=etcd.service kubelet.service\n";
    let service =
        format!("Type=exec\nExecStartPre=-{DAEMON} chore hear\nExecStart={DAEMON} daemon\n{}", limits(&host.platform));
    vec![unit_file("quorate.socket", &socket), lasting_service("quorate.service", "Quorate's daemon", order, &service)]
}
