//! Seeded inventories in which few names are set at many levels, so that precedence decides most values.

use fastrand::Rng;

/// Without `all`. A group's children come later in the list, so there is no cycle.
const GROUPS: [&str; 8] = ["site", "k8s_cluster", "Zone", "kube_node", "etcd", "kube_control_plane", "a-b", "rack"];
/// A pattern, and one of its hosts.
const HOSTS: [(&str, &str); 11] = [
    ("n1", "n1"),
    ("n2:2222", "n2"),
    ("n[1:4]", "n3"),
    ("n[:8:4]:2022", "n4:2022"),
    ("n[0:8:4]:2022", "n4"),
    ("w[08:11].example", "w09.example"),
    ("r[a:b]-[1:2]", "rb-2"),
    ("198.18.1.[11:12]", "198.18.1.11"),
    ("198.18.1.20:22", "198.18.1.20"),
    ("Upper", "Upper"),
    ("2001:db8::7", "2001:db8::7"),
];
const NAMES: [&str; 9] = ["a", "b", "c", "d", "e", "f", "g", "h", "ansible_port"];
#[rustfmt::skip]
const INI_VALUES: [&str; 34] = [
    "1", "-7", "+3", "1_000", "0x1F", "0o17", "010", "00", "1.30", "1e3", ".5", "1.34.3", "True", "true", "None", "no",
    "", "''", "\"two words\"", "'7'", "\"'7'\"", "10.0.0.0/8", "a=b", "1,2", "[1,2]", "\"['a', 'b',]\"", "\"(1, 'x')\"",
    "\"{'k': [1, {'m': None}]}\"", "\"{{ b }}\"", "x#y", "5 # five", "a\\ b", "\"'a\\tb'\"", "'ü'",
];
#[rustfmt::skip]
const YAML_VALUES: [&str; 36] = [
    "1", "-7", "+3", "1_000", "0x1F", "0o17", "010", "08", "0b11", "1.30", "1e3", "1.5e+3", ".5", "1.", "1.34.3", "1:30", "1:75",
    "yes", "Off", "y", "tRue", "~", "null", "", "''", "'yes'", "\"7\"", "!!str 7", "10.0.0.0/8", "[1, b, no]", "{k: [1, {m: ~}]}",
    "\"{{ b }}\"", "x#y", "5 # five", "{<<: [{p: 1, q: 1}, {q: 2, r: 2}], p: 3}", "!unsafe '{{ x'",
];

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

fn some<T: Copy>(rng: &mut Rng, items: &[T], most: usize) -> Vec<T> {
    let mut items = items.to_vec();
    rng.shuffle(&mut items);
    items.truncate(rng.usize(..=most));
    items
}

/// Half of the values are unique, so that a wrong winner cannot pass by luck.
fn assignments(rng: &mut Rng, values: &[&str], before: &str, between: &str, after: &str) -> String {
    let names = some(rng, &NAMES, 5);
    let assign = |name| {
        let value = if rng.bool() { format!("v{}", rng.u32(..)) } else { pick(rng, values).to_owned() };
        format!("{before}{name}{between}{value}{after}")
    };
    names.into_iter().map(assign).collect()
}

fn ini(rng: &mut Rng) -> String {
    let mut sections = Vec::new();
    for (index, group) in ["all"].iter().chain(&GROUPS).enumerate() {
        let hosts = some(rng, &HOSTS, 3).into_iter();
        let hosts: String =
            hosts.map(|(host, _)| format!("{host}{}\n", assignments(rng, &INI_VALUES, " ", "=", ""))).collect();
        let priority =
            if rng.u8(..3) == 0 { format!("ansible_group_priority={}\n", rng.u8(..4)) } else { String::new() };
        sections.push(format!("[{group}]\n{hosts}"));
        sections.push(format!("[{group}:children]\n{}\n", some(rng, &GROUPS[index..], 2).join("\n")));
        sections.push(format!("[{group}:vars]\n{priority}{}", assignments(rng, &INI_VALUES, "", " = ", "\n")));
    }
    rng.shuffle(&mut sections);
    format!("loose\n{}", sections.concat())
}

fn yaml_group(rng: &mut Rng, name: &str, below: &[&str], depth: usize) -> String {
    let pad = " ".repeat(depth * 4);
    let mut text = format!("{pad}{name}:\n{pad}  vars:\n");
    text += &assignments(rng, &YAML_VALUES, &format!("{pad}    "), ": ", "\n");
    text += &format!("{pad}  hosts:\n");
    for (host, _) in some(rng, &HOSTS, 3) {
        text += &format!("{pad}    {host}:\n{}", assignments(rng, &YAML_VALUES, &format!("{pad}      "), ": ", "\n"));
    }
    text += &format!("{pad}  children:\n");
    for index in some(rng, &Vec::from_iter(0..below.len()), 3) {
        text += &yaml_group(rng, below[index], &below[index + 1..], depth + 1);
    }
    text
}

pub fn inventory(seed: u64) -> Vec<(String, String)> {
    let rng = &mut Rng::with_seed(seed);
    let mut files = Vec::new();
    if !seed.is_multiple_of(3) {
        files.push((pick(rng, &["a.ini", "z"]).to_owned(), ini(rng)));
    }
    if seed % 3 != 1 {
        let text = yaml_group(rng, "all", &GROUPS, 0) + &yaml_group(rng, GROUPS[0], &GROUPS[1..], 0);
        files.push((pick(rng, &["hosts.yml", "hosts"]).to_owned(), text));
    }
    let groups = ["all", "ungrouped"].iter().chain(&GROUPS).map(|group| format!("group_vars/{group}"));
    for owner in groups.chain(HOSTS.iter().map(|(_, host)| format!("host_vars/{host}"))) {
        let endings = ["/1.yml", "/2", "/sub/3.yaml", "/4.yml.bak", "/.5.yml", "/6~", "/7.d/8.yml", ".yml", ".yaml"];
        for ending in some(rng, &endings, 2) {
            files.push((format!("{owner}{ending}"), assignments(rng, &YAML_VALUES, "", ": ", "\n")));
        }
    }
    files
}
