use quorate_model::base::Code;
use quorate_model::cluster::Package;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use aws_lc_rs::digest::{SHA256, digest};
use quorate_model::base::{Severity, Version};
use quorate_model::cluster::releases::default_versions;
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::*;

const ARM: Arch = Arch::Arm64;
const KUBELET: &str = "/m/dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubelet";

fn versions() -> Versions {
    let v = Version::new;
    let (etcd, containerd, runc, cni) = (v(3, 5, 16), v(1, 7, 24), v(1, 4, 1), v(1, 9, 0));
    Versions { etcd, containerd, runc, cni, ..default_versions(Some(v(1, 34, 3))) }
}

/// An ELF header for arm64, followed by the program's name.
fn elf(name: impl ToString) -> Vec<u8> {
    let mut bytes = b"\x7fELF".to_vec();
    bytes.resize(64, 0);
    bytes[18] = 0xB7;
    [bytes, name.to_string().into_bytes()].concat()
}

fn tar(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

fn tgz(folder: &str, programs: &[Program]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&tar(programs.iter().map(|program| (format!("{folder}/{program}"), elf(program))))).unwrap();
    encoder.finish().unwrap()
}

/// The paths and checksum formats are spelt out, so that they are not the product's own table again.
fn releases() -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    let mut publish = |path: &str, bytes: Vec<u8>, list_name: &str, list: &str| {
        let (folder, name) = path.rsplit_once('/').unwrap();
        let list = list.replace("OTHER", &"0".repeat(64)).replace("SUM", &hex::encode(digest(&SHA256, &bytes)));
        files.insert(format!("{folder}/{}", list_name.replace("FILE", name)), list.replace("FILE", name).into_bytes());
        files.insert(path.to_owned(), bytes);
    };
    let github = |repository: &str, file: &str| format!("/m/github.com/{repository}/releases/download/{file}");
    publish(KUBELET, elf("kubelet"), "FILE.sha256", "SUM");
    let helm = tgz("linux-arm64", &[Program::Helm]);
    publish("/m/get.helm.sh/helm-v4.2.4-linux-arm64.tar.gz", helm, "FILE.sha256sum", "SUM  FILE\n");
    publish(&KUBELET.replace("kubelet", "kubectl"), elf("kubectl"), "FILE.sha256", "SUM\n");
    let path = github("etcd-io/etcd", "v3.5.16/etcd-v3.5.16-linux-arm64.tar.gz");
    publish(&path, tgz("etcd-v3.5.16-linux-arm64", &Program::ETCD), "SHA256SUMS", "OTHER  x-FILE\nSUM  FILE\n");
    let path = github("containerd/containerd", "v1.7.24/containerd-1.7.24-linux-arm64.tar.gz");
    publish(&path, tgz("bin", &Program::RUNTIME[..3]), "FILE.sha256sum", "SUM *./FILE\r\n");
    let signed = "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\nOTHER  runc.amd64\nSUM  FILE\n-----BEGIN PGP";
    publish(&github("opencontainers/runc", "v1.4.1/runc.arm64"), elf("runc"), "runc.sha256sum", signed);
    let path = github("containernetworking/plugins", "v1.9.0/cni-plugins-linux-arm64-v1.9.0.tgz");
    publish(&path, tgz(".", &Program::CNI), "FILE.sha256", "SUM  FILE\n");
    files
}

/// A mirror on loopback, a cache and an artifacts directory.
struct Bench {
    url: String,
    folder: TempDir,
    requests: Arc<Mutex<Vec<String>>>,
}

/// A file with these contents is announced as longer than it is, and its connection stays open.
const STALLS: &[u8] = b"stalls";
/// An answer that starts with this ends after it, and its connection closes.
const BREAKS: &[u8] = b"#!/bin/sh\n";

impl Bench {
    async fn new(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://me:hunter2@{}/m/", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let log = requests.clone();
        tokio::spawn(async move {
            let mut open = Vec::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (mut stream, mut head) = (BufReader::new(stream), String::new());
                while stream.read_line(&mut head).await.unwrap() > 2 {}
                let path = head.split(' ').nth(1).unwrap();
                let range = head.split_once("range: bytes=").and_then(|(_, rest)| rest.split_once('-'));
                let from = range.map_or(0, |(from, _)| from.parse().unwrap());
                log.lock().await.push(if from == 0 { path.to_owned() } else { format!("{path} from {from}") });
                let (status, body) = match files.get(path) {
                    None => (404, &[][..]),
                    Some(body) if from == 0 || body == STALLS => (200, &body[..]),
                    Some(body) if from >= body.len() => (416, &[][..]),
                    Some(body) => (206, &body[from..]),
                };
                let length = body.len() + usize::from(body == STALLS);
                let is_cut = body.starts_with(BREAKS);
                let body = if is_cut { BREAKS } else { body };
                let reply = format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
                stream.write_all(&[reply.as_bytes(), body].concat()).await.unwrap();
                open.extend((!is_cut).then_some(stream));
            }
        });
        Self { url, folder: tempfile::tempdir().unwrap(), requests }
    }

    fn store(&self) -> Store {
        let artifacts = spec::Artifacts { directory: None, mirror: Some(self.url.clone()) };
        Store { cache: Some(self.folder.path().join("cache")), ..Store::new(&artifacts, versions()) }
    }

    async fn requests(&self) -> Vec<String> {
        std::mem::take(&mut *self.requests.lock().await)
    }
}

fn put(folder: &TempDir, path: &str, bytes: impl AsRef<[u8]>) {
    let path = folder.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn local(folder: &TempDir) -> Store {
    let artifacts = spec::Artifacts { directory: Some(folder.path().display().to_string()), mirror: None };
    // Without a cache, a wrong attempt to download ends before it dials.
    Store { cache: None, ..Store::new(&artifacts, versions()) }
}

fn needs(arch: Arch, programs: &[Program]) -> BTreeSet<(Arch, Program)> {
    programs.iter().map(|program| (arch, *program)).collect()
}

async fn fetch(store: Store, programs: &[Program]) -> Result<Paths, Finding> {
    let progress = Progress { events: tokio::sync::mpsc::unbounded_channel().0, step: 0, host: None, kind: "fetch" };
    store.fetch(&needs(ARM, programs), &progress).await
}

fn assert_programs(paths: &Paths, programs: &[Program]) {
    for program in programs {
        assert_eq!(fs::read(&paths[&(ARM, *program)]).unwrap(), elf(program), "{program}");
    }
}

#[tokio::test]
async fn every_program_is_downloaded_once_and_then_cached() {
    let all =
        [&[Program::Kubelet, Program::Kubectl, Program::Helm][..], &Program::RUNTIME, &Program::ETCD, &Program::CNI]
            .concat();
    let bench = Bench::new(releases()).await;
    assert_programs(&fetch(bench.store(), &all).await.unwrap(), &all);
    let (absent, mut served): (Vec<_>, Vec<_>) = bench.requests().await.into_iter().partition(|p| p.contains("static"));
    served.sort();
    assert_eq!((absent.len(), served), (1, releases().into_keys().collect()));

    assert_programs(&fetch(bench.store(), &all).await.unwrap(), &all);
    assert!(bench.requests().await.is_empty());
}

#[tokio::test]
async fn a_damaged_cache_is_filled_again() {
    let bench = Bench::new(releases()).await;
    let paths = fetch(bench.store(), &Program::ETCD).await.unwrap();
    fs::write(&paths[&(ARM, Program::Etcdctl)], elf("etcdXXX")).unwrap();
    assert_programs(&fetch(bench.store(), &Program::ETCD).await.unwrap(), &Program::ETCD);
}

#[tokio::test]
async fn runs_at_the_same_time_share_a_cache() {
    let bench = Bench::new(releases()).await;
    for paths in futures::future::join_all((0..8).map(|_| fetch(bench.store(), &Program::CNI))).await {
        assert_programs(&paths.unwrap(), &Program::CNI);
    }
}

#[tokio::test]
async fn a_bad_download_is_explained_and_not_kept() {
    let list = format!("{KUBELET}.sha256");
    for (path, served, code, words) in [
        (KUBELET, Some(&b"another"[..]), "checksum-mismatch", "has SHA-256"),
        (KUBELET, Some(STALLS), "download-failed", "nothing arrived"),
        (KUBELET, None, "download-failed", "`kubernetes.version`"),
        (&list, Some(b"<html>Sign in</html>"), "download-failed", "no SHA-256 for kubelet"),
        (&list, None, "download-failed", "404"),
    ] {
        let mut files = releases();
        files.remove(path);
        files.extend(served.map(|bytes| (path.to_owned(), bytes.to_vec())));
        let bench = Bench::new(files).await;
        let mut store = bench.store();
        if served == Some(STALLS) {
            store.stall = Duration::from_millis(200);
        }
        let finding = fetch(store, &[Program::Kubelet]).await.unwrap_err();
        let shown = format!("{finding:?}");
        assert!(finding.code.as_str() == code && shown.contains(words) && !shown.contains("hunter2"), "{shown}");
        for shelf in fs::read_dir(bench.folder.path().join("cache/programs")).unwrap() {
            assert_eq!(fs::read_dir(shelf.unwrap().path()).unwrap().count(), usize::from(served == Some(STALLS)));
        }
    }
}

#[tokio::test]
async fn a_connection_that_breaks_is_followed_by_a_request_for_the_rest() {
    let script = [BREAKS, b"exit\n"].concat();
    let list = hex::encode(digest(&SHA256, &script)).into_bytes();
    let bench = Bench::new([(KUBELET.to_owned(), script.clone()), (format!("{KUBELET}.sha256"), list)].into()).await;
    let paths = fetch(bench.store(), &[Program::Kubelet]).await.unwrap();
    assert_eq!(fs::read(&paths[&(ARM, Program::Kubelet)]).unwrap(), script);
    assert_eq!(bench.requests().await[1..], [KUBELET.to_owned(), format!("{KUBELET} from 10")]);
}

#[tokio::test]
async fn what_an_earlier_run_left_is_used_only_if_it_is_right() {
    let whole = elf("kubelet");
    for (left, requests) in [(&whole[..20], vec![20]), (&whole, vec![whole.len()]), (b"another", vec![7, 0])] {
        let bench = Bench::new(releases()).await;
        let path = fetch(bench.store(), &[Program::Kubelet]).await.unwrap().into_values().next().unwrap();
        fs::remove_file(&path).unwrap();
        fs::write(path.with_file_name("download.partial"), left).unwrap();
        bench.requests().await;
        assert_programs(&fetch(bench.store(), &[Program::Kubelet]).await.unwrap(), &[Program::Kubelet]);
        let offset = |request: &String| request.split_once(" from ").map_or(0, |(_, from)| from.parse().unwrap());
        assert_eq!(Vec::from_iter(bench.requests().await[1..].iter().map(offset)), requests);
        assert!(!path.with_file_name("download.partial").exists());
    }
}

#[tokio::test]
async fn a_mirror_cannot_swap_a_pinned_program() {
    let swapped = elf("runc");
    let folder = "/m/github.com/opencontainers/runc/releases/download/v1.4.3";
    let list = format!("{}  runc.arm64\n", hex::encode(digest(&SHA256, &swapped))).into_bytes();
    let bench =
        Bench::new([(format!("{folder}/runc.arm64"), swapped), (format!("{folder}/runc.sha256sum"), list)].into())
            .await;
    let finding = fetch(bench.store().at(default_versions(None)), &[Program::Runc]).await.unwrap_err();
    assert!(
        finding.code == Code::ChecksumMismatch && finding.details[1].starts_with("Quorate's own list"),
        "{finding:?}"
    );
}

#[test]
fn every_pin_is_of_a_file_that_a_default_or_a_stage_downloads() {
    let mut all = Vec::new();
    for package in Package::ALL {
        let usual = [default_versions(None).of(package)];
        for version in quorate_model::cluster::releases::lines(package).iter().map(|line| line.version).chain(usual) {
            let mut versions = default_versions(None);
            *versions.of_mut(package) = version;
            for (arch, program) in [Arch::Amd64, ARM].into_iter().flat_map(|arch| needs(arch, package.programs())) {
                let (asset, other) = upstream::assets(arch, program, &versions, None);
                all.extend([asset].into_iter().chain(other).filter_map(|asset| asset.pinned()));
            }
        }
    }
    let listed = include_str!("digests.txt").lines().skip(1).map(|line| &line[..64]);
    assert_eq!(BTreeSet::from_iter(all), BTreeSet::from_iter(listed));
}

#[test]
fn a_stage_on_the_way_never_takes_the_goal_s_program() {
    let folder = tempfile::tempdir().unwrap();
    let stage = local(&folder).at(Versions { etcd: Version::new(3, 5, 1), ..versions() });
    let wanted = needs(ARM, &[Program::Etcd, Program::Kubelet]);
    ["etcd", "kubelet"].iter().for_each(|name| put(&folder, &format!("arm64/bin/{name}"), elf(name)));
    assert!(stage.check(&wanted)[0].details[0].ends_with("arm64/bin/etcd-3.5.1"));
    put(&folder, "arm64/bin/etcd-3.5.1", elf("etcd"));
    assert_eq!(directory::at_hand(folder.path()), [(Package::Etcd, Version::new(3, 5, 1))].into());
    assert!(stage.check(&wanted).iter().all(|finding| finding.code != Code::ArtifactMissing));
}

#[test]
fn only_a_listed_file_that_has_changed_is_damaged() {
    let folder = tempfile::tempdir().unwrap();
    let sum = hex::encode(digest(&SHA256, b"good"));
    put(&folder, "SHA256SUMS", format!("{sum}  a/good\r\n{sum}  a/bad\r\n{sum}  a/gone\r\n"));
    [("a/good", "good"), ("a/bad", "goad"), ("a/unlisted", "")]
        .iter()
        .for_each(|(path, text)| put(&folder, path, text));
    let files = ["good", "bad", "gone", "unlisted"].map(|name| folder.path().join("a").join(name)).into();
    let findings = checksums::damaged(&quorate_shared::bundle::read(folder.path()).unwrap(), folder.path(), &files);
    assert!(findings.len() == 1 && findings[0].message.ends_with("a/bad is damaged"), "{findings:?}");
    put(&folder, "SHA256SUMS", "#\n".repeat(1 << 20));
    assert!(quorate_shared::bundle::read(folder.path()).unwrap_err().message.contains("1 MiB"));
}

#[test]
fn without_a_mirror_the_urls_are_upstream_s() {
    let url = |program| {
        let (asset, _) = upstream::assets(Arch::Amd64, program, &versions(), None);
        asset.shown(&asset.file)
    };
    assert_eq!(url(Program::Kubelet), "https://dl.k8s.io/release/v1.34.3/bin/linux/amd64/kubelet");
    assert_eq!(
        url(Program::Ctr),
        "https://github.com/containerd/containerd/releases/download/v1.7.24/containerd-static-1.7.24-linux-amd64.tar.gz"
    );
}

#[tokio::test]
async fn a_directory_comes_first_and_only_a_mirror_fills_its_gaps() {
    let (bench, programs) = (Bench::new(releases()).await, [Program::Kubelet, Program::Bridge]);
    put(&bench.folder, "arm64/cni/bridge", elf("bridge"));
    let alone = local(&bench.folder);
    assert_eq!(alone.check(&needs(ARM, &programs))[0].message, "the artifacts directory lacks kubelet for arm64");
    assert_eq!(fetch(alone.clone(), &programs).await.unwrap_err().code.as_str(), "artifact-missing");

    let both = Store { directory: alone.directory, ..bench.store() };
    assert_eq!(both.check(&needs(ARM, &programs)), []);
    assert_programs(&fetch(both, &programs).await.unwrap(), &programs);
    assert_eq!(bench.requests().await, [format!("{KUBELET}.sha256"), KUBELET.to_owned()]);
}

#[test]
fn files_that_cannot_run_on_the_host_are_reported() {
    let mut cut_short = elf("");
    (cut_short[18], cut_short[41]) = (0x3E, 1);
    for (bytes, words) in
        [(elf(""), "for arm64, not amd64"), (b"<html>".to_vec(), "not a Linux"), (cut_short, "64 of 256")]
    {
        let folder = tempfile::tempdir().unwrap();
        put(&folder, "amd64/bin/runc", bytes);
        let findings = local(&folder).check(&needs(Arch::Amd64, &[Program::Runc]));
        assert!(findings.len() == 1 && findings[0].message.contains(words), "{findings:?}");
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "runs a Linux program")]
fn versions_are_read_from_programs_and_tags() {
    let arch = inspect::native_arch().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let install =
        |name: &str, says: &str| put(&folder, &format!("{arch}/bin/{name}"), format!("#!/bin/sh\necho '{says}'"));
    install("kubelet", "Kubernetes v1.34.2");
    install("etcd", "etcd Version: 3.5.16\nGo Version: 1.24.0");
    install("containerd", "containerd github.com/containerd/containerd 1.7.20~ds1 abc");
    install("runc", "runc version unknown\nspec: 1.0.2");
    put(&folder, "arm64/images/dns.tar", docker(&["registry.k8s.io/coredns/coredns:v1.8.4"]));

    let found = Package::ALL.map(|package| directory::version_of(folder.path(), package).map(String::from));
    assert_eq!(found.map(Option::unwrap_or_default), ["1.34.2", "3.5.16", "1.7.20", "", "", "1.8.4"]);
    let findings = local(&folder).check(&needs(arch, &[Program::Kubelet, Program::Containerd, Program::Etcd]));
    let found: Vec<_> = findings.iter().map(|finding| (finding.code.as_str(), finding.severity)).collect();
    assert_eq!(found, [("artifact-version", Severity::Error), ("artifact-version", Severity::Warning)]);
}

fn docker(tags: &[&str]) -> Vec<u8> {
    let manifest = json!([{"RepoTags": tags}, {"RepoTags": null}]).to_string().into_bytes();
    tar([("manifest.json".to_owned(), manifest), ("layer.tar".to_owned(), vec![1; 5000])])
}

#[test]
fn archives_give_the_names_that_containerd_will_use() {
    let folder = tempfile::tempdir().unwrap();
    let index = json!({"manifests": [
        {"annotations": {"io.containerd.image.name": "a.example/x:1", "org.opencontainers.image.ref.name": "1"}},
        {"annotations": {"org.opencontainers.image.ref.name": "a.example/y:2"}},
        {"annotations": {"org.opencontainers.image.ref.name": "latest"}},
    ]});
    put(&folder, "arm64/images/a.tar", docker(&["busybox", "me/app:1", "index.docker.io/nginx:1", "localhost:5000/z"]));
    put(&folder, "arm64/images/b.tar", tar([("./index.json".to_owned(), index.to_string().into_bytes())]));
    put(&folder, "arm64/images/._a.tar", "junk");
    put(&folder, "arm64/images/README", "junk");
    let names = [
        "docker.io/library/busybox:latest",
        "docker.io/library/nginx:1",
        "docker.io/me/app:1",
        "localhost:5000/z:latest",
    ];
    assert_eq!(
        json!(local(&folder).image_archives(&[Arch::Amd64, ARM].into()).unwrap()),
        json!({"amd64": [], "arm64": [
            {"file_name": "a.tar", "references": names},
            {"file_name": "b.tar", "references": ["a.example/x:1", "a.example/y:2"]},
        ]})
    );
}

#[test]
fn archives_that_cannot_be_imported_are_reported() {
    for (bytes, words) in [
        (docker(&["a"])[..3000].to_vec(), "cut short"),
        (docker(&[]), "has a name"),
        (tgz("x", &[Program::Ctr]), "gzip"),
        (tar([("x".to_owned(), vec![])]), "neither"),
        (vec![b'x'; 2000], "not a tar archive"),
        (vec![], "empty"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        put(&folder, "arm64/images/a.tar", bytes);
        let finding = local(&folder).image_archives(&[ARM].into()).unwrap_err();
        assert!(finding.message.contains("a.tar") && finding.message.contains(words), "{finding:?}");
    }
}
