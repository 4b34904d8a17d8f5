//! The faults of a running cluster of three.

use super::super::{N1, N2, N3};
use super::case::{Case, error, warning};

const REMOVE_GHOST: &str = "retry etcdctl member remove $(etcdctl member list | grep unstarted | cut -d, -f1)";

pub const ROUNDS: &[&[Case]] = &[
    &[
        Case {
            inject: "retry etcdctl member add n4 --learner --peer-urls=https://198.18.1.14:2380",
            undo: REMOVE_GHOST,
            blamed: Some(&[]),
            ..warning("Membership", "A failed join has left a learner", N1, "learner-leftover", "which removes it")
        },
        Case {
            inject: "cd /etc/kubernetes; cp scheduler.conf /root/
                     sed -n 's/.*client-certificate-data: *//p' scheduler.conf | tr -d '\"' | base64 -d >/root/valid
                     openssl x509 -in /root/valid -pubkey -noout >/root/public
                     openssl x509 -new -subj /CN=system:kube-scheduler -force_pubkey /root/public \
                         -CA pki/ca.crt -CAkey pki/ca.key -days -1 -out /root/old
                     old=$(base64 -w0 /root/old)
                     sed -i \"s|client-certificate-data:.*|client-certificate-data: $old|\" scheduler.conf",
            undo: "cp /root/scheduler.conf /etc/kubernetes/",
            ..warning(
                "Certificates",
                "The certificate inside a kubeconfig has expired",
                N2,
                "certificate-expired",
                "quorate apply",
            )
        },
        Case {
            in_file: |file| file.set("endpoint.extraNames", ["api.lab.test"]),
            blamed: Some(&[N1, N2, N3]),
            ..warning(
                "Certificates",
                "A new name is not in the certificates",
                N3,
                "certificate-name-missing",
                "every name",
            )
        },
    ],
    &[
        Case {
            inject: "retry etcdctl member add n4 --peer-urls=https://198.18.1.14:2380",
            undo: REMOVE_GHOST,
            blamed: Some(&[]),
            ..warning(
                "Membership",
                "A voter was added and never started",
                N1,
                "voter-never-started",
                "which removes it",
            )
        },
        Case {
            inject: "cd /etc/kubernetes/pki; cp sa.key /root/; openssl genrsa -out sa.key",
            undo: "cp /root/sa.key /etc/kubernetes/pki/",
            ..error("Certificates", "One control plane has another signing key", N3, "keys-differ", "the wrong copy")
        },
    ],
    &[
        Case {
            inject: r#"kubectl run held --image docker.io/library/busybox:lab --image-pull-policy Never \
                           --overrides '{"spec": {"nodeName": "n1", "terminationGracePeriodSeconds": 0}}' -- sleep inf
                       kubectl create pdb held --selector run=held --min-available 1
                       kubectl wait pdb held --for 'jsonpath={.status.currentHealthy}=1' --timeout 60s"#,
            undo: "kubectl delete pdb,pod held",
            ..warning("Upgrades", "A disruption budget lets no pod go", N1, "budget-blocks-drain", "loosen the budget")
        },
        Case {
            in_file: |file| file.set("kubernetes.version", "1.33.4"),
            blamed: Some(&[]),
            // The lab's artifacts are of the running version.
            with: &["upgrade-skew", "setting-fixed", "artifact-version", "registry-unreachable"],
            ..error(
                "Upgrades",
                "The file names an earlier minor release",
                N2,
                "version-downgrade",
                "or a later version",
            )
        },
    ],
    &[
        Case {
            in_file: |file| file.set("etcd.version", "3.6.5"),
            blamed: Some(&[]),
            with: &["artifact-version", "registry-unreachable"],
            detail: "3.5.33",
            ..error(
                "Upgrades",
                "etcd is to go from 3.5.16 to 3.6, without the patch between",
                N3,
                "artifact-missing",
                "put them there",
            )
        },
        Case {
            in_file: |file| file.set("kubernetes.version", "1.33.4"),
            blamed: Some(&[]),
            ..error(
                "Upgrades",
                "A later stage would go back a minor release",
                N2,
                "version-downgrade",
                "or a later version",
            )
        },
    ],
    &[Case {
        inject: r#"id=$(etcdctl endpoint status -w fields | sed -n 's/"MemberID" : //p')
                   curl --fail --cacert $ETCDCTL_CACERT --cert $ETCDCTL_CERT --key $ETCDCTL_KEY \
                       --data '{"action": "ACTIVATE", "alarm": "NOSPACE", "memberID": "'$id'"}' \
                       $ETCDCTL_ENDPOINTS/v3/maintenance/alarm"#,
        undo: "etcdctl alarm disarm",
        ..error(
            "Restore and quota",
            "The space alarm is on, with room in the database",
            N2,
            "etcd-space-alarm",
            "alarm disarm",
        )
    }],
    &[Case {
        inject: "systemctl stop etcd",
        ..warning("Membership", "A member is stopped", N3, "component-down", "which starts it")
    }],
    &[Case {
        inject: "systemctl stop etcd; rm -r /var/lib/etcd/member",
        ..warning("Membership", "A member has lost its data", N3, "member-wiped", "joins the host again")
    }],
];
