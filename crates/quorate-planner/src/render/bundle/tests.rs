use quorate_model::stored::Checksums;

use super::*;
use crate::testing;

/// As users store it. This text never changes: a new format gets a new one.
const FORMAT_1: &str = "# Quorate bundle, version 1\n\
    e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855  amd64/bin/runc\n";

#[test]
fn checksums_are_read_as_they_are_written_and_as_people_save_them() {
    let first = Checksums::parse(FORMAT_1).unwrap();
    assert_eq!((first.0.len(), first.to_string().as_str()), (1, FORMAT_1));
    let untidy =
        format!("\u{feff}{}\r\n", FORMAT_1.replace("  ", "\t*./").replace("e3b0", "E3B0").replace('\n', " \r\n"));
    assert_eq!(Checksums::parse(&untidy), Ok(first));
    assert_eq!(Checksums::parse("SHA256 (runc) = 00\n"), Ok(Checksums::default()));
}

#[test]
fn a_damaged_or_later_list_is_refused_with_its_line() {
    assert!(Checksums::parse(&FORMAT_1.replace("e3b0", "")).unwrap_err().starts_with("2: "));
    assert!(Checksums::parse(&FORMAT_1.replace("version 1", "version 2")).unwrap_err().contains("version \"2\""));
}

#[test]
fn a_bundle_has_all_that_any_host_gets() {
    let cluster = testing::cluster();
    let (programs, images) = (programs(&cluster), images(&cluster, &Observation::default()));
    for host in cluster.hosts.values() {
        assert!(DesiredState::of(&cluster, None, host).programs.iter().all(|program| programs.contains(program)));
        assert!(render::images(&cluster, host).iter().all(|image| images.contains(image)));
    }
}

#[test]
fn only_the_images_of_containers_count() {
    let rendered = "kind: ConfigMap\ndata: {image: not-this, containers: 'image: nor-this'}\n---\n\
        kind: CronJob\nkind: CronJob\nspec: {jobTemplate: {spec: {template: {spec: \
        {initContainers: [{image: a}], containers: [{image: 'b:1'}, {name: c}]}}}}}\n";
    assert_eq!(images_in(rendered), Ok(["a", "b:1"].map(str::to_owned).into()));
    assert_eq!(images_in("a: b\n---\ncontainers: [\n"), Err(3));
}

#[test]
fn an_image_is_skipped_only_by_its_whole_name() {
    for text in ["r.test:5000/a", "r.test:5000/a:1", "r.test:5000/a:1@sha256:12"] {
        assert!(is_meant(text, "r.test:5000/a:1@sha256:12"), "{text}");
    }
    assert!(!is_meant("r.test", "r.test:5000/a") && !is_meant("r.test/a", "r.test/ab:1") && !is_meant("a:1", "a:12"));
}

#[test]
fn an_image_is_named_as_the_kubelet_looks_for_it() {
    let names = |reference| names_of(reference).map(|names| names.join(" "));
    assert_eq!(names("busybox").unwrap(), "docker.io/library/busybox:latest");
    assert_eq!(names("r.test:5000/a/b@sha256:12").unwrap(), "r.test:5000/a/b@sha256:12");
    assert_eq!(names("quay.io/a:v1@sha256:12").unwrap(), "quay.io/a:v1 quay.io/a@sha256:12");
    for bad in ["", "a b", "r.test/../x", "r.test/a?x", "r.test//a", "a:"] {
        assert_eq!(names(bad), None, "{bad}");
    }
}
