//! The settings that keep a cluster running, and the daemon's share of them.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::backup::Schedule;
use crate::cluster::{Cluster, Host, Settings};
use crate::credential::{Credential, Profile, Storage};
use crate::render;
use crate::span::Span;
use crate::spec::Spec;

/// The signer that a node names when it asks the control planes to renew a certificate.
pub const RENEWAL_SIGNER: &str = "quorate.io/renewal";
const LIFETIME: Span = Span::days(365);
const DRAIN_TIMEOUT: Span = Span::minutes(2);
const LONGEST_MARGIN: Span = Span::days(30);

/// The default is what a cluster has whose record says nothing of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Upkeep {
    pub certificate_lifetime: Span,
    pub auto_renew: bool,
    pub max_unavailable: u16,
    #[serde(skip_serializing_if = "is_usual_drain_timeout")]
    pub drain_timeout: Span,
    /// 0 for none.
    pub metrics_port: u16,
}

fn is_usual_drain_timeout(span: &Span) -> bool {
    *span == DRAIN_TIMEOUT
}

impl Default for Upkeep {
    fn default() -> Self {
        Self {
            certificate_lifetime: LIFETIME,
            auto_renew: false,
            max_unavailable: 1,
            drain_timeout: DRAIN_TIMEOUT,
            metrics_port: 0,
        }
    }
}

impl Upkeep {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn of(spec: &Spec) -> Self {
        Self {
            certificate_lifetime: spec.certificates.lifetime.unwrap_or(LIFETIME),
            auto_renew: spec.certificates.auto_renew.unwrap_or(true),
            max_unavailable: spec.upgrade.max_unavailable.unwrap_or(1),
            drain_timeout: spec.upgrade.drain_timeout.unwrap_or(DRAIN_TIMEOUT),
            metrics_port: spec.metrics.port.unwrap_or(0),
        }
    }

    /// `apply` renews a certificate that has less than this many seconds left. A host does so sooner by itself.
    pub fn renewal_margin(&self) -> i64 {
        (self.certificate_lifetime.seconds / 4).min(LONGEST_MARGIN.seconds).cast_signed()
    }
}

impl Settings {
    pub fn gives_the_daemon_duties(&self) -> bool {
        let schedule = self.supplied.backups.as_ref().and_then(Schedule::read);
        self.upkeep.auto_renew || self.upkeep.metrics_port != 0 || schedule.is_some()
    }
}

/// What a daemon does beside balancing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Duties {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renewal: Option<Renewal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renewal {
    pub lifetime: Span,
    /// Only where they lie. A renewed certificate says what the old one said.
    pub credentials: Vec<Credential>,
}

impl Duties {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Renewal {
    /// How often a host looks. A worker needs two looks, and the API forgets a signed request after an hour.
    pub fn period(&self) -> Span {
        Span { seconds: (self.lifetime.seconds / 30).clamp(2, 600) }
    }

    pub fn is_due(&self, not_after: i64, now: i64) -> bool {
        not_after - now < (self.lifetime.seconds / 3).cast_signed()
    }
}

pub fn duties(cluster: &Cluster, host: &Host) -> Duties {
    let upkeep = cluster.settings.upkeep;
    let metrics = (upkeep.metrics_port != 0 && host.is_node())
        .then(|| SocketAddr::new(host.addresses.node_ip(), upkeep.metrics_port));
    let place = |mut credential: Credential| {
        match &mut credential.storage {
            // The kubelet renews its own.
            Storage::Kubelet => return None,
            Storage::Kubeconfig { server, .. } => server.clear(),
            Storage::Pair { .. } => {}
        }
        Some(Credential { profile: Profile::default(), ..credential })
    };
    let renewal = upkeep.auto_renew.then(|| Renewal {
        lifetime: upkeep.certificate_lifetime,
        credentials: render::credentials(cluster, host).into_iter().filter_map(place).collect(),
    });
    Duties { metrics, renewal }
}
