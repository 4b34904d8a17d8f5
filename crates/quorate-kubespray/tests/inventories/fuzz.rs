//! Seeded mutations of the fixtures. Whatever the bytes, an import gives a result or an error, and never panics.

use std::fs;

use fastrand::Rng;
use quorate_model::base::finding;
use quorate_model::spec;
use quorate_model::spec::Loaded;
use quorate_planner::resolve::validate;

use crate::{FIXTURES, Files, files_of, generate, import, shown, with_variables, write};

#[rustfmt::skip]
const PIECES: [&str; 64] = [
    "\n", "\r", "\t", " ", "#", ";", "=", ":", ": ", "- ", ",", "'", "\"", "\\", "[", "]", "{", "}", "(", ")", "|", "~", "*", "%",
    "{{", "}}", "{%", "%}", "{#", "[1:9]", "[0:99999999999]", "[z:a]", ":children", ":vars", "&a ", "*a", "<<: ", "!vault ", "!unsafe ",
    "---\n", "? ", "ü", "\u{feff}", "\u{2028}", "\0", "0x", "-1", "99999999999999999999", "1e999", "all", "etcd", "hostvars", "groups",
    " | default(1)", " | ipaddr(-1)", " | ipsubnet(0, 9)", " | regex_replace('(.)', '\\1\\9')", " is version('1', '<')", " | combine({})",
    "{% for x in range(999) %}", "{% endfor %}", " lookup('vars', 'a')", "kube_version: ", "\nnode_labels: ",
];

/// How many cases to run, unless the environment asks for a longer run.
pub fn runs(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |count| count.parse().unwrap())
}

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, other: &[u8]) {
    let at = rng.usize(..=bytes.len());
    let end = (at + rng.usize(..24)).min(bytes.len());
    match rng.u8(..8) {
        0 => drop(bytes.drain(at..end)),
        1 => bytes.insert(at, rng.u8(..)),
        2 => drop(bytes.splice(at..at, bytes[at..end].repeat(rng.usize(..80)))),
        3 => drop(bytes.splice(at..end, other.iter().copied().skip(rng.usize(..=other.len())).take(80))),
        _ => drop(bytes.splice(at..at, PIECES[rng.usize(..PIECES.len())].bytes())),
    }
}

#[test]
fn mutated_inventories_never_panic() {
    let mut corpus = FIXTURES.map(files_of).to_vec();
    let generated = generate::inventory(2).into_iter().take(4).map(|(name, text)| (name.into(), text.into_bytes()));
    corpus.push((generated.collect::<Files>(), "".into()));
    let folders: Vec<_> = corpus.iter().map(|(files, _)| write(files)).collect();
    let (mut read, mut refused) = (0, 0);
    for seed in 0..runs("QUORATE_FUZZ_RUNS", 400) {
        let rng = &mut Rng::with_seed(seed);
        let index = rng.usize(..corpus.len());
        let ((files, entry), folder) = (&corpus[index], folders[index].path());
        let (name, original) = &files[rng.usize(..files.len())];
        let mut bytes = original.clone();
        for _ in 0..rng.usize(1..4) {
            let other = &files[rng.usize(..files.len())].1;
            mutate(rng, &mut bytes, other);
        }
        fs::write(folder.join(name), &bytes).unwrap();
        let outcome = std::panic::catch_unwind(|| import(&folder.join(entry)));
        match outcome.unwrap_or_else(|_| panic!("seed {seed}, {name:?}:\n{}", String::from_utf8_lossy(&bytes))) {
            Ok(imported) => {
                read += 1;
                assert!(!shown(&imported, folder).contains("swordfish"), "seed {seed} shows a secret");
                let printed = spec::to_yaml(&imported.spec, false);
                let loaded = Loaded { spec: imported.spec, origins: imported.origins };
                if !finding::any_error(&validate::spec_findings(&loaded)) {
                    // `import` refuses what is over the file's limits.
                    let fault = spec::parse("printed", printed.as_bytes()).err();
                    assert!(fault.is_none_or(|it| it.message.contains("at most")), "seed {seed} prints\n{printed}");
                }
            }
            Err(error) => {
                refused += 1;
                assert!(!error.fix.is_empty() && !error.message.contains("does not fit"), "seed {seed}: {error}");
            }
        }
        fs::write(folder.join(name), original).unwrap();
    }
    eprintln!("{read} read, {refused} refused");
    assert!(read > refused / 4 && refused > read / 20, "the mutations should reach both outcomes");
}

#[rustfmt::skip]
const TERMS: [&str; 18] = [
    "''", "'ü€'", "'10.0.0.0/8'", "'::1'", "'1.2.3'", "'(a*)*'", "0", "-1", "1.5", "9223372036854775807", "true", "none", "[]", "{}",
    "missing", "nic", "groups", "hostvars",
];

fn expression(rng: &mut Rng, filters: &[&str], depth: u8) -> String {
    let mut inner =
        || if depth == 0 { TERMS[rng.usize(..TERMS.len())].to_owned() } else { expression(rng, filters, depth - 1) };
    let (one, other, third) = (inner(), inner(), TERMS[rng.usize(..TERMS.len())]);
    let filter = filters[rng.usize(..filters.len())];
    match rng.u8(..12) {
        0 | 1 => one,
        2 => format!("[{one}, {other}]"),
        3 => format!("({one})[{third}:{other}]"),
        4 => format!("({one} {} {other})", ["+", "*", "~", "//", "%", "**", "in", "<", "or"][rng.usize(..9)]),
        5 => format!("({one} is {}({other}, {third}))", ["version", "match", "search"][rng.usize(..3)]),
        6 | 7 => format!("({one} | {filter})"),
        8..=10 => format!("({one} | {filter}({other}))"),
        _ => format!("({one} | {filter}({other}, {third}))"),
    }
}

#[test]
fn random_expressions_never_panic() {
    let filters = "default bool int float string list join first last length min max sum sort unique flatten map select selectattr \
        extract combine dict2items items2dict ternary mandatory replace regex_replace regex_search split trim upper indent format batch \
        slice round to_json from_json from_yaml b64encode b64decode ipaddr ipsubnet ipwrap ipv4 ipv6 union difference intersect basename";
    let (filters, mut evaluated) = (Vec::from_iter(filters.split(' ')), 0);
    for seed in 0..runs("QUORATE_FUZZ_RUNS", 400) {
        let text = expression(&mut Rng::with_seed(seed), &filters, (seed % 3) as u8);
        let variables = format!("nic: {{dns: [a, b], mtu: 9}}\ndns_domain: \"{{{{ {text} }}}}\"");
        let imported = std::panic::catch_unwind(|| with_variables(&variables)).unwrap_or_else(|_| panic!("{text}"));
        evaluated += usize::from(imported.is_ok_and(|imported| imported.findings.is_empty()));
    }
    assert!(evaluated > 20, "only {evaluated} have a value");
}

#[test]
fn comparing_whole_hosts_is_an_error() {
    for text in ["hostvars < hostvars", "hostvars.n1 < {}", "[hostvars.n1, hostvars.n1] | sort | length"] {
        let imported = with_variables(&format!("dns_domain: '{{{{ {text} }}}}'")).unwrap();
        assert_eq!(crate::codes(&imported.findings), ["cannot-evaluate"], "{text}");
    }
}
