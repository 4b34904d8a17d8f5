//! metrics-server, for `kubectl top` and autoscaling.

use serde_json::{Value, json};

use super::builtin::*;
use crate::cluster::Cluster;
use crate::spec::AddonSpec;

pub struct MetricsServer;

impl Addon for MetricsServer {
    fn about(&self) -> About {
        About {
            name: "metrics-server",
            chart: "metrics-server",
            repository: "https://kubernetes-sigs.github.io/metrics-server",
            version: "3.13.0",
            namespace: "kube-system",
            images: &[("image", "registry.k8s.io/metrics-server/metrics-server")],
            signs: &["/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io"],
            ..About::default()
        }
    }

    fn values(&self, Cluster { settings, .. }: &Cluster, _: &AddonSpec) -> Value {
        let mut args = vec![
            "--cert-dir=/tmp",
            "--kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname",
            "--kubelet-use-node-status-port",
            "--metric-resolution=15s",
        ];
        if !settings.security.kubelet_certificates
            && settings.tuning.kubelet.get("serverTLSBootstrap") != Some(&json!(true))
        {
            // The kubelets' certificates are self-signed.
            args.push("--kubelet-insecure-tls");
        }
        // Not in `args`, which the user's own list would replace.
        json!({"defaultArgs": args, "tolerations": on_control_planes()})
    }
}
