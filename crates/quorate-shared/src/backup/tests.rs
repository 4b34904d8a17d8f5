use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use aws_lc_rs::digest::{SHA256, digest};
use quorate_model::base::Secret;
use quorate_model::stored::backup::FORMAT;
use quorate_model::stored::{Backup, Identity, Manifest};
use quorate_model::testing;

use super::{archive, file};

/// As users store it. This file never changes: a new format gets a new one.
const FORMAT_1: &[u8] = include_bytes!("../../fixtures/backup-1.tar.gz");

fn snapshot() -> Vec<u8> {
    let data = b"not quite a database".repeat(50);
    [&data[..], digest(&SHA256, &data).as_ref()].concat()
}

fn backup() -> Backup {
    let cluster = Identity { name: "prod".into(), id: "5eed".into() };
    let (host, settings) = (testing::name("n1"), testing::settings());
    let texts = |name: &str| BTreeMap::from([(name.to_owned(), Secret::new("hunter2\n"))]);
    Backup {
        manifest: Manifest {
            version: FORMAT,
            taken: 1_800_000_000,
            host,
            cluster,
            settings,
            encrypted: true,
            backups: None,
            servers: [].into(),
        },
        spec: Secret::new("name: prod\n"),
        keys: texts("etcd/ca.key"),
        files: texts(&format!("/etc/{}/policy.yaml", "long ".repeat(30))),
    }
}

fn written(backup: &Backup) -> Vec<u8> {
    let (mut bytes, snapshot) = (Vec::new(), snapshot());
    archive::write(&mut bytes, backup, &snapshot[..], snapshot.len() as u64).unwrap();
    bytes
}

#[test]
fn a_backup_opens_whole_in_the_present_format_and_the_first() {
    let mut unpacked = Vec::new();
    assert_eq!(archive::read(&written(&backup())[..], &mut unpacked).unwrap(), backup());
    assert_eq!(unpacked, snapshot());

    let first = archive::read(FORMAT_1, &mut Vec::new()).unwrap();
    assert_eq!((first.manifest.cluster.name.as_str(), first.manifest.encrypted), ("prod", true));
    assert_eq!((first.keys["etcd/ca.key"].expose(), first.files["/etc/policy.yaml"].expose()), ("key\n", "policy\n"));
    assert_eq!(first.manifest.settings.versions.kubernetes.to_string(), "1.34.3");
}

#[test]
fn no_cut_and_no_changed_byte_goes_unnoticed() {
    let bytes = written(&backup());
    let refuse = |bytes: &[u8]| format!("{:#}", archive::read(bytes, &mut Vec::new()).unwrap_err());
    // gzip's header has a time and two flags that mean nothing.
    for at in 10..bytes.len() {
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        // A few bits of a compressed stream are padding.
        match archive::read(&changed[..], &mut Vec::new()) {
            Ok(read) => assert_eq!(read, backup(), "at {at}"),
            Err(error) => assert!(!format!("{error:#}").contains("hunter2")),
        }
        refuse(&bytes[..at]);
    }
    assert!(refuse(&[&bytes[..], b"x"].concat()).contains("follows its end"));
    let later = Backup { manifest: Manifest { version: FORMAT + 1, ..backup().manifest }, ..backup() };
    assert!(refuse(&written(&later)).contains("later release"));
}

#[test]
fn a_failed_write_leaves_the_older_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (folder.path().join("b.tar.gz"), written(&backup()));
    file::store(&path, &[], &mut std::io::sink(), |out| Ok(out.write_all(&bytes)?)).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(file::store(&path, &[], &mut std::io::sink(), |out| Ok(out.write_all(&bytes[..100])?)).is_err());
    assert_eq!((fs::read(&path).unwrap(), fs::read_dir(folder.path()).unwrap().count()), (bytes, 1));
}

#[test]
fn a_plain_snapshot_needs_its_checksum() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("etcd.db");
    fs::write(&path, snapshot()).unwrap();
    assert_eq!(file::open(&path, None, &mut Vec::new()).unwrap(), None);
    fs::write(&path, &snapshot()[1..]).unwrap();
    assert!(file::open(&path, None, &mut Vec::new()).unwrap_err().to_string().contains("checksum"));
}

#[test]
fn a_mistyped_public_key_is_noticed() {
    let key = age::pq::Identity::generate().to_public().to_string();
    assert!(super::file::is_public_key(&key));
    for damaged in [&key[..key.len() - 1], "age1abc", "ssh-ed25519 AAAA"] {
        assert!(!super::file::is_public_key(damaged), "{damaged}");
    }
}

/// Inside the compression, whose checksum would hide the rest.
#[test]
fn a_fuzzed_backup_is_whole_or_refused_without_a_secret() {
    let mut archive = Vec::new();
    std::io::copy(&mut flate2::read::GzDecoder::new(&written(&backup())[..]), &mut archive).unwrap();
    for bytes in testing::mutants(&archive) {
        let (packed, mut unpacked) =
            (flate2::read::GzEncoder::new(&bytes[..], flate2::Compression::none()), Vec::new());
        match archive::read(std::io::BufReader::new(packed), &mut unpacked) {
            Ok(read) => assert_eq!((read, unpacked), (backup(), snapshot())),
            Err(error) => assert!(!format!("{error:#}").contains("hunter2"), "{error:#}"),
        }
    }
}
