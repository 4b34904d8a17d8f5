//! What is known about fields by their name alone.

/// Maps whose keys are the user's own, not Quorate's fields.
pub(super) fn is_free_map(field: &str) -> bool {
    ["args", "env", "files", "filesFrom", "labels", "config", "options", "addons", "sysctls", "hooks", "runtimes"]
        .contains(&field)
}

/// The sections that take `args`.
pub(super) const COMPONENTS: [&str; 5] = ["apiServer", "controllerManager", "scheduler", "etcd", "kubelet"];

/// What kubeadm, kubespray and habit call things, squashed, and what they are called here.
const SYNONYMS: [(&str, &str); 23] = [
    ("accessip", "advertise"),
    ("clustername", "name"),
    ("cni", "plugin"),
    ("controller", "control-plane"),
    ("controlplaneendpoint", "endpoint"),
    ("certsans", "extraNames"),
    ("extraargs", "args"),
    ("extraenvs", "env"),
    ("hostname", "name"),
    ("hostname", "host"),
    ("ip", "address"),
    ("key", "identityFile"),
    ("kubenode", "worker"),
    ("master", "control-plane"),
    ("networking", "network"),
    ("node", "worker"),
    ("nodes", "hosts"),
    ("podcidr", "pods"),
    ("podsubnet", "pods"),
    ("proxyjump", "jump"),
    ("servicecidr", "services"),
    ("servicesubnet", "services"),
    ("vip", "virtualIp"),
];

/// A name without its case, spaces and punctuation.
pub(super) fn squash(name: &str) -> String {
    name.chars().filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase).take(64).collect()
}

/// The one of `known` that `typed` most likely stands for.
pub(super) fn nearest<'a>(typed: &str, known: &[&'a str]) -> Option<&'a str> {
    let typed = squash(typed);
    let by_meaning = known.iter().find(|name| SYNONYMS.contains(&(typed.as_str(), name)));
    let by_spelling = || {
        let distances = known.iter().map(|name| (strsim::damerau_levenshtein(&typed, &squash(name)), name));
        distances.filter(|(distance, name)| *distance <= name.len().div_ceil(4)).min().map(|(_, name)| name)
    };
    by_meaning.or_else(by_spelling).copied()
}
