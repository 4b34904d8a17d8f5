//! The add-ons that most clusters need next: storage, ingress, certificates and GitOps.

use serde_json::{Value, json};

use super::builtin::{About, Addon, set};
use crate::cluster::Cluster;
use crate::spec::AddonSpec;

const LOCAL_PATH_HELPER: &str = "docker.io/library/busybox";
const BUSYBOX_VERSION: &str = "1.37.0";

pub struct LocalPath;

impl Addon for LocalPath {
    fn about(&self) -> About {
        About {
            name: "local-path",
            chart: "oci://ghcr.io/rancher/local-path-provisioner/charts/local-path-provisioner",
            version: "0.0.37",
            namespace: "local-path-storage",
            images: &[("image", "docker.io/rancher/local-path-provisioner"), ("helperImage", LOCAL_PATH_HELPER)],
            signs: &["/apis/storage.k8s.io/v1/storageclasses/local-path"],
            is_privileged: true,
            gives_way: true,
            ..About::default()
        }
    }

    fn values(&self, _: &Cluster, _: &AddonSpec) -> Value {
        // With `latest`, a node would pull for each volume.
        json!({"storageClass": {"defaultClass": true}, "helperImage": {"tag": BUSYBOX_VERSION}})
    }

    fn operators_images(&self, _: &str) -> Vec<String> {
        vec![format!("{LOCAL_PATH_HELPER}:{BUSYBOX_VERSION}")]
    }
}

pub struct Traefik;

impl Addon for Traefik {
    fn about(&self) -> About {
        About {
            name: "traefik",
            chart: "traefik",
            repository: "https://traefik.github.io/charts",
            version: "41.3.0",
            namespace: "traefik",
            signs: &["/apis/networking.k8s.io/v1/ingressclasses/traefik"],
            gives_way: true,
            ..About::default()
        }
    }

    fn values(&self, cluster: &Cluster, _: &AddonSpec) -> Value {
        let mut values = json!({"global": {"checkNewVersion": false, "sendAnonymousUsage": false}});
        if let Some((registry, path)) = cluster
            .settings
            .images
            .repository
            .as_ref()
            .and(cluster.settings.image("docker.io/library/traefik").rsplit_once('/'))
        {
            values["image"] = json!({"registry": registry, "repository": path});
        }
        values
    }
}

pub struct CertManager;

impl Addon for CertManager {
    fn about(&self) -> About {
        About {
            name: "cert-manager",
            chart: "cert-manager",
            repository: "https://charts.jetstack.io",
            version: "1.21.1",
            namespace: "cert-manager",
            signs: &["/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/cert-manager-webhook"],
            gives_way: true,
            ..About::default()
        }
    }

    fn values(&self, cluster: &Cluster, addon: &AddonSpec) -> Value {
        // The chart refuses the two together.
        let mut values = json!({"crds": {"enabled": !addon.is_on("/installCRDs")}});
        cluster
            .settings
            .images
            .repository
            .iter()
            .for_each(|repository| set(&mut values, "imageRegistry", repository.as_str()));
        values
    }
}

pub struct ArgoCd;

impl Addon for ArgoCd {
    fn about(&self) -> About {
        About {
            name: "argo-cd",
            chart: "argo-cd",
            repository: "https://argoproj.github.io/argo-helm",
            version: "10.1.1",
            namespace: "argocd",
            images: &[
                ("global.image", "quay.io/argoproj/argocd"),
                ("dex.image", "ghcr.io/dexidp/dex"),
                ("redis.image", "ecr-public.aws.com/docker/library/redis"),
            ],
            signs: &["/apis/apps/v1/namespaces/argocd/deployments/argocd-server"],
            gives_way: true,
            ..About::default()
        }
    }

    fn values(&self, _: &Cluster, _: &AddonSpec) -> Value {
        // Argo CD's own manual calls its objects argocd-server and so on.
        json!({"fullnameOverride": "argocd"})
    }
}
