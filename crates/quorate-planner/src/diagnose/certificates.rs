//! Certificates: their dates, keys, signers and names, in files and inside kubeconfigs.

use std::collections::BTreeSet;

use quorate_model::base::finding::error_if;
use quorate_model::base::text::span;
use quorate_model::base::{CLUSTER_CA, Code, DAEMON_CLIENT, KUBELET_DIR, NodeName, counted, is_loopback, list};
use quorate_model::cluster::Maker;
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{Certificate, KUBESPRAY_ETCD_SSL};

use super::{Chart, Examination, ExaminedHost, Part};
use crate::resolve::group::grouped;

const NOTICE: i64 = 30 * 86_400;

pub fn diagnose(examination: &Examination, chart: &mut Chart) {
    authorities(examination, chart);
    let dialled: Vec<String> = examination.endpoint().into_iter().chain(examination.virtual_endpoint()).collect();
    for (name, host) in &examination.hosts {
        // A host judges dates by its own clock.
        let mut report = Report { name, host, chart, now: examination.now + host.setup.clock_ms / 1000 };
        report.dates();
        report.soundness();
        report.names(&dialled);
    }
}

/// kubespray's `pki` is a link to its `ssl`.
fn is_same_file(one: &str, other: &str) -> bool {
    let usual = |path: &str| path.replacen("/etc/kubernetes/ssl/", "/etc/kubernetes/pki/", 1);
    usual(one) == usual(other)
}

fn authorities(examination: &Examination, chart: &mut Chart) {
    let holders = grouped(examination.hosts.iter().filter_map(|(name, host)| {
        Some((&host.certificates.found.iter().find(|one| is_same_file(&one.path, CLUSTER_CA))?.public_key, name))
    }));
    let mut groups: Vec<Vec<&NodeName>> = holders.into_values().collect();
    groups.sort_by_key(Vec::len);
    if let [strangers @ .., most] = &groups[..]
        && !strangers.is_empty()
    {
        let strangers = strangers.concat();
        let message = format!("the cluster CA of {} is not that of {}", list(&strangers), list(most.iter().take(8)));
        let fix = "reset the hosts that were set up apart or kept an old cluster's files, and join them again";
        let finding = Code::TwoClusters.error(message, fix).on_all(strangers.iter().copied());
        chart.add(finding).breaking(strangers.iter().map(|name| Part::Node((*name).clone())));
    }
}

struct Report<'a> {
    name: &'a NodeName,
    host: &'a ExaminedHost,
    chart: &'a mut Chart,
    now: i64,
}

impl Report<'_> {
    /// What fails without this file.
    fn users(&self, path: &str) -> Vec<Part> {
        let naming =
            self.host.setup.files.iter().filter(|(_, files)| files.iter().any(|file| is_same_file(&file.path, path)));
        let mut parts: Vec<Part> = naming.map(|(component, _)| Part::of(self.name, component)).collect();
        let sight = |component: &str| Part::Sight(self.name.clone(), component.to_owned());
        parts.extend(match path.rsplit('/').next().unwrap_or_default() {
            "admin.conf" | "super-admin.conf" => Some(sight("kube-apiserver")),
            "healthcheck-client.crt" => Some(sight("etcd")),
            "kubelet.conf" | "kubelet-client-current.pem" | "kubelet-server-current.pem" => {
                Some(Part::of(self.name, "kubelet"))
            }
            _ => path.starts_with(DAEMON_CLIENT).then(|| Part::of(self.name, "quorate")),
        });
        parts
    }

    fn how_to_renew(&self, paths: &[&str]) -> String {
        let name = self.name;
        if self.host.certificates.found.iter().any(|one| one.is_authority && paths.contains(&one.path.as_str())) {
            "sign the authority again with its own key, put it on every host and in every kubeconfig, and renew the rest".to_owned()
        } else if self.host.setup.maker == Some(Maker::Quorate) {
            "run `quorate certs renew`".to_owned()
        } else if paths.iter().all(|path| path.starts_with(KUBESPRAY_ETCD_SSL)) {
            format!("sign anew with {KUBESPRAY_ETCD_SSL}/ca.pem, as kubespray's etcd role does, and restart etcd")
        } else if paths.iter().all(|path| path.contains("kubelet.conf") || path.starts_with(KUBELET_DIR)) {
            format!("give the kubelet on {name} a new kubelet.conf from `kubeadm kubeconfig user`, and restart it")
        } else {
            format!("on {name}, run `kubeadm certs renew all` and restart the control plane's pods")
        }
    }

    /// One finding for all that `fault` describes. It is a warning if nothing fails by it yet.
    fn add(&mut self, code: Code, state: &str, fault: impl Fn(&Certificate) -> Option<String>) {
        let certificates = self.host.certificates.found.iter();
        let faulty: Vec<(&Certificate, String)> = certificates.filter_map(|one| Some((one, fault(one)?))).collect();
        let message = match &faulty[..] {
            [] => return,
            [(one, _)] if one.in_kubeconfig => format!("the certificate inside {} on {} {state}", one.path, self.name),
            [(one, _)] => format!("{} on {} {state}", one.path, self.name),
            several => format!("on {}, each of {} {state}", self.name, counted(several.len(), "certificate")),
        };
        let paths: Vec<&str> = faulty.iter().map(|(one, _)| one.path.as_str()).collect();
        let is_early = code == Code::CertificateNotYetValid;
        let fix = match is_early {
            true => "set the clocks of this host and of the one that signed, and keep them right with NTP".to_owned(),
            false => self.how_to_renew(&paths),
        };
        let lines = faulty.iter().map(|(one, why)| format!("{} ({}): {why}", one.path, one.subject));
        let users = paths.iter().flat_map(|path| self.users(path));
        let broken: Vec<Part> = users.filter(|_| code != Code::CertificateExpiring).collect();
        let finding = error_if(!broken.is_empty(), code.error(message, fix).on(self.name).details(lines));
        self.chart.add_after(finding, is_early.then(|| Part::Clock(self.name.clone()))).breaking(broken);
    }

    fn dates(&mut self) {
        let now = self.now;
        self.add(Code::CertificateExpired, "has expired", |one| {
            (one.not_after < now).then(|| format!("expired {} ago", span(now - one.not_after)))
        });
        self.add(Code::CertificateNotYetValid, "is not valid yet", |one| {
            (one.not_before > now).then(|| format!("valid in {}", span(one.not_before - now)))
        });
        self.add(Code::CertificateExpiring, "expires soon", |one| {
            // The kubelet renews its own before the last tenth of their lives, however short those are.
            let (life, left) = (one.not_after - one.not_before, one.not_after - now);
            let notice = if one.path.starts_with(KUBELET_DIR) { NOTICE.min(life / 10) } else { NOTICE };
            (0..notice).contains(&left).then(|| format!("expires in {}", span(left)))
        });
    }

    fn soundness(&mut self) {
        self.add(Code::CertificateKeyMismatch, "does not match its key", |one| {
            (one.key_matches == Some(false))
                .then(|| "a server that runs keeps the old pair, and then fails to restart".to_owned())
        });
        let all = &self.host.certificates.found;
        self.add(Code::CertificateWrongCa, "is from another CA", |one| {
            // A signer that is not on the host at all may be an outside CA, which is no fault.
            let namesake = all.iter().find(|other| other.is_authority && other.subject == one.issuer)?;
            (one.signed_by.is_none() && !one.is_authority)
                .then(|| format!("{} has the issuer's name, and did not sign it", namesake.path))
        });
        for path in &self.host.certificates.damaged {
            let (message, parts) = (format!("{path} on {} holds no readable certificate", self.name), self.users(path));
            let finding = Code::CertificateDamaged.error(message, self.how_to_renew(&[path])).on(self.name);
            self.chart.add(error_if(!parts.is_empty(), finding)).breaking(parts);
        }
    }

    fn names(&mut self, endpoints: &[String]) {
        let setup = &self.host.setup;
        if let Some(server) = &setup.api_server {
            let mut wanted: BTreeSet<String> = server.advertise.iter().map(ToString::to_string).collect();
            wanted.extend(endpoints.iter().map(|endpoint| host_of(endpoint).to_owned()));
            self.lacking(server.certificate.as_deref(), &wanted, Vec::new());
        }
        if let Some(member) = &setup.member {
            let hosts = member.peer_urls.iter().filter(|url| url.starts_with("https:")).map(|url| host_of(url));
            let wanted = hosts.filter(|host| !is_loopback(host)).map(str::to_owned).collect();
            self.lacking(member.peer_certificate.as_deref(), &wanted, vec![Part::Port(self.name.clone(), 2380)]);
        }
    }

    fn lacking(&mut self, path: Option<&str>, wanted: &BTreeSet<String>, parts: Vec<Part>) {
        let mut all = self.host.certificates.found.iter();
        let Some(certificate) = path.and_then(|path| all.find(|one| is_same_file(&one.path, path))) else { return };
        let lacking: Vec<&String> = wanted.iter().filter(|name| !certificate.is_valid_for(name)).collect();
        if lacking.is_empty() {
            return;
        }
        let message =
            format!("{} on {} does not name {}, at which it is dialled", certificate.path, self.name, list(lacking));
        let fix = match self.host.setup.has_record {
            true => "run `quorate apply`, which issues it with every name",
            false => {
                "add the name to kubeadm's certSANs, move the old pair away, since kubeadm keeps it, and issue a new one"
            }
        };
        let finding = Code::CertificateNameMissing.error(message, fix).on(self.name);
        self.chart.add(finding.detail(format!("it names {}", list(&certificate.names)))).breaking(parts);
    }
}
