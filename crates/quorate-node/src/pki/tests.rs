use std::collections::BTreeMap;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::LazyLock;

use quorate_model::base::{
    ADMIN_CONFIG, CLUSTER_CA, Credential, Issued, KUBELET_CLIENT, PKI_DIR, RECORD, SHARED_KEYS, Secret, Service, Span,
    Storage,
};
use quorate_model::rpc::pki::*;
use quorate_model::stored::{Claim, Identity, Record};
use quorate_model::testing;
use quorate_planner::render;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use x509_parser::asn1_rs::{Any, FromDer};

use super::kubeconfig::Kubeconfig;
use super::*;

const CA_KEY: &str = "/etc/kubernetes/pki/ca.key";
static KEYS: LazyLock<BTreeMap<String, Secret>> = LazyLock::new(|| shared::generate().unwrap());

struct Host {
    root: TempDir,
    state: HostState,
}

fn founding() -> FoundCluster {
    let host = testing::host(1, &[]);
    let cluster = Identity { name: "prod".into(), id: "1".into() };
    let founders = [(host.name.clone(), host.addresses.peer_url())].into();
    FoundCluster { claim: Claim { cluster, settings: testing::settings(), ..testing::record(&host).claim }, founders }
}

fn wanted(name: &str) -> Credential {
    let cluster = testing::cluster();
    let all = render::credentials(&cluster, &cluster.hosts[&testing::name("n1")]);
    all.into_iter().find(|credential| credential.name == name).unwrap()
}

fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    format!("{:#}", result.unwrap_err())
}

impl Host {
    fn bare() -> Self {
        let root = TempDir::new().unwrap();
        let state = HostState::at(root.path());
        state.mark_locked();
        Self { root, state }
    }

    /// Killed right after the commit point.
    fn committed() -> Self {
        let (host, FoundCluster { claim, founders }) = (Self::bare(), founding());
        let (pending_keys, founders) = (Some(KEYS.clone()), Some(founders));
        let record = Record { pending_keys, ..Record::new(claim, founders) };
        host.state.replace_record(|_| Ok(record)).unwrap();
        host
    }

    fn founded() -> Self {
        let host = Self::committed();
        shared::found(&host.state, founding()).unwrap();
        host
    }

    fn record(&self) -> Record {
        self.state.record().unwrap().unwrap()
    }

    fn put(&self, path: &str, text: &str) {
        fs::create_dir_all(self.state.path(path).parent().unwrap()).unwrap();
        fs::write(self.state.path(path), text).unwrap();
    }

    fn sign(&self, wanted: &Credential, public_key: String) -> Result<String> {
        let (authority, profile) = (wanted.authority, wanted.profile.clone());
        sign(&self.state, Sign { authority, profile, public_key, lifetime: Span::days(365) })
    }

    fn request(&self, wanted: &Credential) -> String {
        let public_key = credential::make_key(&self.state, MakeKey { credential: wanted.clone() }).unwrap();
        self.sign(wanted, public_key).unwrap()
    }

    fn install(&self, wanted: &Credential, certificate: &str) -> Result<()> {
        let (credential, certificate) = (wanted.clone(), certificate.to_owned());
        credential::install(&self.state, InstallCredential { credential, certificate, stale: Some(Service::Kubelet) })
    }

    fn issue(&self, wanted: &Credential) -> String {
        let certificate = self.request(wanted);
        self.install(wanted, &certificate).unwrap();
        certificate
    }

    fn inspect(&self, wanted: &Credential) -> Option<Issued> {
        inspect(&self.state, InspectKeys { credentials: vec![wanted.clone()] }).unwrap().issued.remove(&wanted.name)
    }

    /// Checks that the files are exactly the record's, and that only root can read a key.
    fn assert_tidy(&self) {
        fn walk(folder: &Path) -> Vec<std::path::PathBuf> {
            let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
            paths.flat_map(|path| if path.is_dir() { walk(&path) } else { vec![path] }).collect()
        }
        let mut owned = self.record().owned.files;
        for path in walk(self.root.path()) {
            let name = format!("/{}", path.strip_prefix(self.root.path()).unwrap().display());
            assert!(name == RECORD || owned.remove(&name), "{name} is not owned");
            let is_public = name.ends_with(".crt");
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, if is_public { 0o644 } else { 0o600 });
        }
        assert_eq!(owned, [].into());
    }
}

#[test]
fn founding_makes_the_keys_once() {
    let host = Host::bare();
    shared::found(&host.state, founding()).unwrap();
    let hashes = shared::hashes(&host.state).unwrap();
    assert_eq!(hashes.len(), SHARED_KEYS.len());
    assert_eq!((host.record().pending_keys, host.record().founders), (None, Some(founding().founders)));
    shared::found(&host.state, founding()).unwrap();
    assert_eq!(shared::hashes(&host.state).unwrap(), hashes);
    host.assert_tidy();

    let mut other = founding();
    other.claim.cluster.id = "2".into();
    assert!(message(shared::found(&host.state, other)).contains("another cluster"));
}

#[test]
fn a_founding_killed_after_any_file_is_finished_with_the_committed_keys() {
    for written in 0..=KEYS.len() {
        let host = Host::committed();
        let keys = KEYS.clone().into_iter().take(written).collect();
        shared::write_keys(&host.state, WriteSharedKeys { keys }).unwrap();
        shared::found(&host.state, founding()).unwrap();
        let names = KEYS.keys().cloned().collect();
        assert_eq!(shared::read_keys(&host.state, ReadSharedKeys { names }).unwrap(), *KEYS);
        assert_eq!(host.record().pending_keys, None);
        host.assert_tidy();
    }
}

#[test]
fn another_clusters_keys_are_never_replaced() {
    let host = Host::bare();
    host.put("/etc/kubernetes/pki/sa.key", "theirs");
    assert!(message(shared::found(&host.state, founding())).contains("sa.key is left from another cluster"));
    assert_eq!(host.state.record().unwrap(), None);

    let host = Host::committed();
    host.put("/etc/kubernetes/pki/sa.key", "theirs");
    assert!(
        message(shared::write_keys(&host.state, WriteSharedKeys { keys: KEYS.clone() })).contains("sa.key differs")
    );
    assert_eq!(shared::hashes(&host.state).unwrap().len(), 1);
}

#[test]
fn only_shared_keys_are_handed_out_and_changes_need_the_lock() {
    let host = Host::founded();
    let names = ["apiserver.key".to_owned()].into();
    assert!(message(shared::read_keys(&host.state, ReadSharedKeys { names })).contains("not one of the shared keys"));
    let unlocked = HostState::at(host.root.path());
    assert!(message(credential::make_key(&unlocked, MakeKey { credential: wanted("apiserver") })).contains("lock"));
}

#[test]
fn each_kind_of_credential_reads_back_even_when_calls_are_repeated() {
    let host = Host::founded();
    for wanted in ["etcd-peer", "admin.conf", "kubelet.conf"].map(wanted) {
        let certificate = host.request(&wanted);
        assert_eq!(host.inspect(&wanted), None);
        // A second run asks for the key again, which must not make the first certificate useless.
        host.request(&wanted);
        host.install(&wanted, &certificate).unwrap();
        host.install(&wanted, &certificate).unwrap();

        let issued = host.inspect(&wanted).unwrap();
        assert_eq!(issued.profile, wanted.profile);
        assert_eq!((issued.not_after - quorate_shared::clock::now() + 43_200) / 86_400, 365);
        let is_kubeconfig = matches!(wanted.storage, Storage::Kubeconfig { .. });
        assert_eq!(issued.server.as_deref(), is_kubeconfig.then_some("https://api.example.org:6443"));
    }
    assert_eq!(host.record().stale, [Service::Kubelet].into());
    assert!(host.state.path(KUBELET_CLIENT).is_symlink());
    host.assert_tidy();
}

#[test]
fn renewal_leaves_the_old_credential_in_force_until_the_end() {
    let host = Host::founded();
    for (wanted, keeps_key) in [(wanted("apiserver"), true), (wanted("scheduler.conf"), false)] {
        let old = x509::certificates(&host.issue(&wanted)).remove(0);
        let renewed = host.request(&wanted);
        assert!(host.inspect(&wanted).is_some());
        host.install(&wanted, &renewed).unwrap();
        let new = x509::certificates(&renewed).remove(0);
        let (old, new) = (x509::parse(&old).unwrap(), x509::parse(&new).unwrap());
        assert_eq!(old.public_key() == new.public_key(), keeps_key);
        assert_ne!(old.serial, new.serial);
    }
}

#[test]
fn a_wrong_certificate_is_refused_and_a_damaged_one_is_absent() {
    let (host, wanted) = (Host::founded(), wanted("apiserver"));
    host.issue(&wanted);
    let stranger = host.sign(&wanted, KeyPair::generate().unwrap().public_key_pem()).unwrap();
    assert!(message(host.install(&wanted, &stranger)).contains("another key"));
    let foreign = host.request(&Credential { authority: Authority::Etcd, ..wanted.clone() });
    assert!(message(host.install(&wanted, &foreign)).contains("another CA"));
    assert!(host.inspect(&wanted).is_some());

    for (file, text) in [("crt", stranger.as_str()), ("crt", &foreign), ("crt", ""), ("key", "damaged")] {
        host.put(&format!("{PKI_DIR}/apiserver.{file}"), text);
        assert_eq!(host.inspect(&wanted), None);
        host.issue(&wanted);
        assert!(host.inspect(&wanted).is_some());
    }
}

/// The traditional form inside a PKCS#8 key, which is what Go writes.
fn traditional(key: &KeyPair, label: &str) -> String {
    let mut rest = Any::from_der(key.serialized_der()).unwrap().1.data;
    for _version_and_algorithm in 0..2 {
        rest = Any::from_der(rest).unwrap().0;
    }
    pem::encode(&pem::Pem::new(label, Any::from_der(rest).unwrap().1.data))
}

#[test]
fn inspection_follows_the_kubelets_rotation() {
    let (host, wanted) = (Host::founded(), wanted("kubelet.conf"));
    host.issue(&wanted);
    let key = KeyPair::generate().unwrap();
    let mut rotated = wanted.clone();
    rotated.profile.common_name = "rotated".into();
    let path = KUBELET_CLIENT.replace("current", "2031-01-01-00-00-00");
    host.put(&path, &(host.sign(&rotated, key.public_key_pem()).unwrap() + &traditional(&key, "EC PRIVATE KEY")));
    fs::remove_file(host.state.path(KUBELET_CLIENT)).unwrap();
    symlink(host.state.path(&path), host.state.path(KUBELET_CLIENT)).unwrap();
    assert_eq!(host.inspect(&wanted).unwrap().profile, rotated.profile);
}

#[test]
fn a_foreign_ca_signs_with_its_subject_untouched() {
    let (host, wanted) = (Host::founded(), wanted("apiserver"));
    let key = x509::private_key(KEYS["ca.key"].expose()).unwrap();
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    // The same attribute twice, which rcgen cannot read back.
    params.distinguished_name.push(DnType::OrganizationalUnitName, "Zürich");
    params.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 11]), "Platform");
    host.put(CLUSTER_CA, &format!("{}{}", KEYS["etcd/ca.crt"].expose(), params.self_signed(&key).unwrap().pem()));
    host.put(CA_KEY, &traditional(&key, "RSA PRIVATE KEY"));
    let leaf = x509::certificates(&host.issue(&wanted)).remove(0);
    assert_eq!(x509::parse(&leaf).unwrap().issuer().iter_organizational_unit().count(), 2);

    params.not_after = rcgen::date_time_ymd(2001, 2, 3);
    host.put(CLUSTER_CA, &params.self_signed(&key).unwrap().pem());
    assert!(message(host.sign(&wanted, key.public_key_pem())).contains("expired on 2001-02-03"));
    host.put(CA_KEY, KEYS["sa.key"].expose());
    assert!(message(host.sign(&wanted, key.public_key_pem())).contains("does not belong"));
}

#[test]
fn the_admin_config_is_renamed_and_its_errors_quote_nothing() {
    let (host, wanted) = (Host::founded(), wanted("admin.conf"));
    let certificate = host.issue(&wanted);
    let call = || ReadAdminConfig { server: "https://198.18.1.12:6443".into(), cluster_name: "prod".into() };
    let text = kubeconfig::read_admin(&host.state, call()).unwrap();
    assert!(text.expose().contains("current-context: prod\n") && text.expose().contains("user: prod-admin\n"));
    let config = Kubeconfig::parse(text.expose()).unwrap();
    assert_eq!((&config.server, &config.certificate), (&call().server, &certificate));

    let misled = Kubeconfig { authority: KEYS["etcd/ca.crt"].expose().into(), ..config };
    host.put(ADMIN_CONFIG, misled.to_text("a", "b", "c").expose());
    assert_eq!(host.inspect(&wanted), None);
    host.put(ADMIN_CONFIG, "client-key-data: [hunter2");
    assert!(!message(kubeconfig::read_admin(&host.state, call())).contains("hunter2"));
}

#[test]
#[ignore = "needs openssl"]
fn leaves_of_any_kind_of_ca_pass_openssl_with_only_the_root_trusted() {
    let (host, wanted) = (Host::founded(), wanted("apiserver"));
    let sh = |script: &str| {
        let output = std::process::Command::new("sh")
            .args(["-ec", script])
            .current_dir(host.state.path(PKI_DIR))
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    };
    let curve = |name: &str| format!("ecparam -genkey -name {name}");
    for (key, subject) in [
        ("genrsa -traditional 2048".to_owned(), "/DC=org/DC=example/OU=a/OU=b/CN=Société Générale"),
        ("genpkey -algorithm RSA".to_owned(), "/O=Zürich+OU=北京/emailAddress=a@example.org"),
        (curve("prime256v1"), "/CN=p256"),
        (curve("secp384r1"), "/CN=p384"),
        (curve("secp521r1"), "/CN=p521"),
    ] {
        let make = format!("openssl req -x509 -utf8 -multivalue-rdn -key ca.key -subj '{subject}'");
        let root = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=root -keyout r.key -out r.crt";
        for (script, length) in [
            (format!("openssl {key} >ca.key; {make} | tee r.crt >ca.crt"), 1),
            (format!("{root}; {make} -CA r.crt -CAkey r.key | cat - r.crt >ca.crt"), 2),
        ] {
            sh(&script);
            assert_eq!(x509::certificates(&host.issue(&wanted)).len(), length, "{script}");
            sh("openssl verify -purpose sslserver -CAfile r.crt -untrusted apiserver.crt apiserver.crt");
            assert!(host.inspect(&wanted).is_some(), "{script}");
        }
    }
    let bundle = read(&host.state, CLUSTER_CA).unwrap();
    let first = &bundle[..bundle.rfind("-----BEGIN").unwrap()];
    assert!(x509::trusts_the_same(first, &bundle));
    assert!(!x509::trusts_the_same(first, &format!("{first}{}", KEYS["ca.crt"].expose())));
    // A supplied certificate may bring an intermediate that the host does not have.
    sh("cp r.crt ca.crt");
    assert!(host.inspect(&wanted).is_some());
}

#[test]
fn kubesprays_layout_has_its_own_paths_and_a_missing_key_shows() {
    let host = Host::committed();
    host.state.update_record(|record| record.claim.settings.etcd_layout = EtcdLayout::Kubespray).unwrap();
    shared::found(&host.state, founding()).unwrap();
    let storage = Storage::Pair { stem: "/etc/ssl/etcd/ssl/member-n1.pem".into() };
    host.issue(&Credential { storage, ..wanted("etcd-peer") });
    let files = fs::read_dir(host.state.path("/etc/ssl/etcd/ssl")).unwrap().map(|file| file.unwrap().file_name());
    let names = ["ca-key.pem", "ca.pem", "member-n1-key.pem", "member-n1.pem"];
    assert_eq!(files.collect::<std::collections::BTreeSet<_>>(), names.map(Into::into).into());

    let faults = || inspect(&host.state, InspectKeys { credentials: Vec::new() }).unwrap().cannot_sign;
    assert_eq!(faults(), [].into());
    fs::remove_file(host.state.path("/etc/ssl/etcd/ssl/ca-key.pem")).unwrap();
    host.put(CA_KEY, KEYS["sa.key"].expose());
    assert_eq!(faults()[&Authority::Etcd], "/etc/ssl/etcd/ssl/ca-key.pem is missing");
    assert!(faults()[&Authority::Cluster].contains("does not belong"));
}
