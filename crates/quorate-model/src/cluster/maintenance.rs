//! The settings that keep a cluster running, and the daemon's share of them.

use crate::base::Share;
use serde::{Deserialize, Serialize};

use crate::base::Span;
use crate::spec::Spec;

const LIFETIME: Span = Span::days(365);
const DRAIN_TIMEOUT: Span = Span::minutes(2);
const LONGEST_MARGIN: Span = Span::days(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Maintenance {
    pub certificate_lifetime: Span,
    pub auto_renew: bool,
    pub max_unavailable: Share,
    #[serde(default = "usual_drain_timeout", skip_serializing_if = "is_usual_drain_timeout")]
    pub drain_timeout: Span,
    /// 0 for none.
    pub metrics_port: u16,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub helm: bool,
}

fn usual_drain_timeout() -> Span {
    DRAIN_TIMEOUT
}

fn is_usual_drain_timeout(span: &Span) -> bool {
    *span == DRAIN_TIMEOUT
}

impl Maintenance {
    pub fn of(spec: &Spec) -> Self {
        Self {
            certificate_lifetime: spec.certificates.lifetime.unwrap_or(LIFETIME),
            auto_renew: spec.certificates.auto_renew.unwrap_or(true),
            max_unavailable: spec.upgrade.max_unavailable.unwrap_or(Share::Count(1)),
            drain_timeout: spec.upgrade.drain_timeout.unwrap_or(DRAIN_TIMEOUT),
            metrics_port: spec.metrics.port.unwrap_or(0),
            helm: spec.helm == Some(true),
        }
    }

    /// `apply` renews a certificate that has less than this many seconds left. A host does so sooner by itself.
    pub fn renewal_margin(&self) -> i64 {
        (self.certificate_lifetime.seconds / 4).min(LONGEST_MARGIN.seconds).cast_signed()
    }
}
