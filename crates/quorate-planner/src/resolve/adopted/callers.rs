//! What calls the API at an address that may not answer: the nodes of an adopted cluster need not have a balancer.

use quorate_model::base::json::items;
use quorate_model::base::{Code, Finding, NodeName, Role, list};
use quorate_model::cluster::{Addresses, Cluster};
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{Adoption, Observation, endpoint_host};

use crate::render::adopted::objects::{CILIUM, proxy_server};
use crate::resolve::remembered;

const SHARE_IT: &str = "set `endpoint.host` to a balancer or a virtual IP, and run `quorate apply`";

/// Something of the operator's that calls the API servers by address, and that Quorate does not move.
struct Caller<'a> {
    what: String,
    servers: Vec<&'a str>,
    fix: String,
    /// Pods lose their network without it.
    is_vital: bool,
}

fn callers(adoption: &Adoption) -> Vec<Caller<'_>> {
    let cilium = adoption.objects.iter().filter_map(|objects| objects.get(CILIUM));
    let variables = cilium.flat_map(|pods| items(&pods["spec"]["template"]["spec"]["containers"][0]["env"]));
    let servers = variables.filter(|variable| variable["name"] == "KUBERNETES_SERVICE_HOST");
    let cilium = servers.filter_map(|variable| variable["value"].as_str()).map(|server| Caller {
        what: "Cilium".to_owned(),
        servers: vec![server],
        fix: "set Cilium's `k8sServiceHost` to a balancer or a virtual IP".to_owned(),
        is_vital: true,
    });
    let nginx = adoption.hosts.iter().filter_map(|(name, found)| {
        let proxy = found.installation.nginx_proxy.as_ref().filter(|proxy| !proxy.servers.is_empty())?;
        Some(Caller {
            what: format!("nginx-proxy on {name}"),
            servers: proxy.servers.iter().map(String::as_str).collect(),
            fix: format!("if pods call the API on localhost:6443, list every control plane in {}", proxy.config_path),
            is_vital: false,
        })
    });
    cilium.chain(nginx).collect()
}

fn is_on(server: &str, name: &NodeName, own: &Addresses) -> bool {
    let host = if server.parse::<std::net::IpAddr>().is_ok() { server } else { host_of(server) };
    host == name.as_str() || host.parse().is_ok_and(|ip| [own.address, own.advertise].contains(&ip))
}

/// What stays tied to some of the control planes, though there are more.
pub(crate) fn findings(adoption: &Adoption, cluster: &Cluster) -> Vec<Finding> {
    let planes = || cluster.with_role(Role::ControlPlane);
    let lone = endpoint_host(cluster).filter(|_| planes().count() > 1).map(|name| {
        let message = format!("the endpoint is {name} itself, so whatever uses it loses the API when {name} is down");
        Code::EndpointIsAHost.warning(message, SHARE_IT).on(name)
    });
    let lagging = |caller: Caller| {
        let (called, others): (Vec<_>, Vec<_>) =
            planes().partition(|host| caller.servers.iter().any(|server| is_on(server, &host.name, &host.addresses)));
        let names = || called.iter().map(|host| &host.name);
        let message =
            format!("{} calls the API only on {}, and Quorate does not change that", caller.what, list(names()));
        let finding = Code::ApiAddressTheirs.warning(message, caller.fix).on_all(names());
        (!called.is_empty() && !others.is_empty()).then_some(finding)
    };
    lone.into_iter().chain(callers(adoption).into_iter().filter_map(lagging)).collect()
}

/// Without the balancers, a joiner's kubelet calls the endpoint. `failed` are the hosts that cannot reach that.
pub fn endpoint_needed(
    cluster: &Cluster,
    observed: &Observation,
    endpoint: &str,
    failed: &[&NodeName],
) -> Option<Finding> {
    let adoption = observed.adoption.as_ref().filter(|adoption| !adoption.is_balanced(cluster))?;
    let joiners = adoption.joiners(cluster).filter(|(host, found)| !found.is_node() && failed.contains(&&host.name));
    let names: Vec<&NodeName> = joiners.map(|(host, _)| &host.name).collect();
    let message =
        format!("{} cannot reach {endpoint}, through which this cluster's kubelets call the API", list(&names));
    let fix = "let the name resolve there, as in /etc/hosts on the other nodes, and open the way to it";
    (!names.is_empty()).then(|| Code::EndpointNeeded.error(message, fix))
}

/// What would lose the API with this host, since it calls it by its own address.
pub fn stranded_without(observed: &Observation, name: &NodeName) -> Vec<Finding> {
    let Some(adoption) = &observed.adoption else { return Vec::new() };
    let seen = adoption.hosts.get(name).and_then(|found| found.addresses);
    let Some(own) = seen.or_else(|| Some(remembered(name, observed)?.0)) else { return Vec::new() };
    let is_it = |server: &str| is_on(server, name, &own);
    let kubelets =
        adoption.hosts.iter().filter(|(other, found)| *other != name && found.kubelet_server().is_some_and(is_it));
    let mut users: Vec<String> = kubelets.map(|(other, _)| format!("the kubelet on {other}")).collect();
    users.extend(proxy_server(adoption).is_some_and(|server| is_it(&server)).then(|| "kube-proxy".to_owned()));
    let loses = |what: &str| format!("without {name}, {what} would lose the API");
    let mut findings = Vec::new();
    if !users.is_empty() {
        findings.push(Code::EndpointIsAHost.error(loses(&list(users)), SHARE_IT));
    } else if adoption.running.endpoint.as_ref().is_some_and(|endpoint| is_it(&endpoint.host)) {
        let message = format!("the endpoint is {name}, so kubeconfigs will stop working");
        findings.push(Code::EndpointIsAHost.warning(message, SHARE_IT));
    }
    for caller in callers(adoption).iter().filter(|caller| caller.servers.iter().all(|server| is_it(server))) {
        findings.push(match caller.is_vital {
            true => Code::ApiAddressTheirs.error(loses(&caller.what), caller.fix.clone()),
            false => Code::ApiAddressTheirs.warning(loses(&caller.what), caller.fix.clone()),
        });
    }
    findings.into_iter().map(|finding| finding.on(name)).collect()
}
