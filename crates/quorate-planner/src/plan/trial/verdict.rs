//! What a program's answer comes to.

use quorate_model::base::finding::error_if;
use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::observed::redact::{HIDDEN, is_secret_flag};
use quorate_model::rpc::{TRIAL_ROOT, Tried};
use quorate_model::spec::Origins;
use serde_json::Value;

use super::Trial;

/// How the programs say that they go on without a setting.
const IGNORES: [&str; 3] = ["strict decoding error", "unrecognized environment variable", "Ignoring unknown key"];

/// How they begin their reason to stop, which pages of usage or a stack may follow.
const STOPS: [&str; 8] = [
    "panic: ",
    "Error: ",
    "command failed",
    "flag provided but not defined",
    "invalid value",
    "failed to verify flags",
    "\"fatal\"",
    "containerd: ",
];

/// The system's own words: the program had taken its settings, and met the sandbox.
const SANDBOX: [&str; 8] = [
    "no such file or directory",
    "does not exist",
    "permission denied",
    "operation not permitted",
    "cannot assign requested address",
    "network is unreachable",
    "no default routes",
    "unable to find suitable network address",
];

const MOST_QUOTED: usize = 400;

impl Trial {
    /// `None` if the program accepts its settings.
    pub fn verdict(&self, host: &NodeName, tried: &Tried, origins: &Origins) -> Option<Finding> {
        let lines = || tried.log.expose().lines().filter(|line| !line.trim().is_empty());
        let with = |marks: &[&str]| lines().find(|line| marks.iter().any(|mark| line.contains(mark)));
        let stop = tried.has_failed.then(|| with(&STOPS).or_else(|| lines().next_back()));
        if stop == Some(None) {
            return Some(self.untried(host, "it fails, and does not say why"));
        }
        let stop = stop.flatten().filter(|line| !SANDBOX.iter().any(|words| line.contains(words)));
        let said = gist(stop.or_else(|| with(&IGNORES))?);
        let (place, said) = (self.place(host, &said, origins), self.without_secrets(said));

        let verb = if stop.is_some() { "rejects" } else { "would ignore" };
        let message =
            format!("{} on {host} {verb} {}", self.title(), place.as_deref().unwrap_or("one of its settings"));
        let fix = match place {
            Some(_) => "correct it, or take it out".to_owned(),
            None if self.is_ours => {
                format!("write the `{}` section without that setting, or choose another version", self.section)
            }
            None => format!("take that setting out of the files of {} on each host", self.name),
        };
        // What another tool has left may have been ignored for years.
        let stops = stop.is_some() || self.is_ours || place.is_some();
        Some(error_if(stops, Code::SettingRejected.error(message, fix)).on(host).detail(format!("it says: {said}")))
    }

    pub fn untried(&self, host: &NodeName, why: &str) -> Finding {
        let message = format!("{} on {host} could not be asked about its settings", self.title());
        Code::SettingUntried.warning(message, "none is needed: a setting that fails is taken back").on(host).detail(why)
    }

    pub fn title(&self) -> String {
        self.version.map_or(self.name.to_owned(), |version| format!("{} {version}", self.name))
    }

    fn without_secrets(&self, said: String) -> String {
        let flags = self.request.args.iter().filter_map(|word| word.strip_prefix("--")?.split_once('='));
        let of_flags = flags.filter(|(flag, value)| is_secret_flag(flag, value)).map(|(_, value)| value);
        let secrets = of_flags.chain(self.request.env.values().map(|value| value.expose()));
        // These are no secrets, and hiding them would garble the rest.
        let secrets = secrets.filter(|value| value.len() > 2 && value.parse::<bool>().is_err());
        // Quoted, as Go's messages have it, a value may be spelt otherwise.
        let spellings = secrets.flat_map(|value| [value.escape_debug().to_string(), value.to_owned()]);
        let said = spellings.fold(said, |said, secret| said.replace(&secret, HIDDEN));
        said.replace(TRIAL_ROOT, "").chars().take(MOST_QUOTED).collect()
    }

    /// The field of the file that the answer names.
    fn place(&self, host: &NodeName, said: &str, origins: &Origins) -> Option<String> {
        let mut words = Vec::from_iter(
            said.split(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter))
                .map(|word| word.trim_start_matches('-')),
        );
        words.extend(said.contains("feature gate").then_some(["feature-gates", "featureGates"]).into_iter().flatten());
        let is_named = |path: &&String| {
            let parts = Vec::from_iter(path.split('.'));
            let is_own = parts[0] == self.section
                || parts.contains(&self.section)
                    && (parts[0] == "groups" || path.starts_with(&format!("hosts.{host}.")));
            let is_setting = parts[..parts.len() - 1].iter().any(|part| ["args", "env", "config"].contains(part));
            is_own && is_setting && parts.last().is_some_and(|name| words.contains(name))
        };
        origins.0.keys().filter(is_named).max_by_key(|path| path.len()).map(|path| origins.describe(path))
    }
}

/// A line of a log without its time and its source.
fn gist(line: &str) -> String {
    if let Ok(Value::Object(fields)) = serde_json::from_str(line) {
        let parts =
            ["msg", "err", "error", "environment-variable"].into_iter().filter_map(|key| fields.get(key)?.as_str());
        return Vec::from_iter(parts).join(": ");
    }
    let error =
        line.split_once(" err=").map(|(_, quoted)| serde_json::from_str(quoted).unwrap_or_else(|_| quoted.to_owned()));
    error.unwrap_or_else(|| line.trim_start_matches("Error: ").trim_start_matches("panic: ").to_owned())
}
