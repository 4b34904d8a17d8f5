//! Says why a learner makes no progress, with the log lines that show it.

use quorate_model::base::{NodeName, log};
use quorate_model::cluster::MemberId;
use quorate_planner::plan::membership::Join;

const CERTIFICATE: &[&str] =
    &["x509: ", "tls: bad certificate", "tls: unknown certificate", "does not match any of DNS"];
const NETWORK: &[&str] = &[
    "i/o timeout",
    "no route to host",
    "connection refused",
    "network is unreachable",
    "Client.Timeout",
    "cannot fetch cluster info",
];
const FATAL: &[&str] = &["\"fatal\"", "\"panic\"", "panic: ", "Failed at step", "flag provided but not defined"];
const QUOTES_PER_HOST: usize = 3;

pub struct Evidence<'a> {
    pub join: &'a Join,
    pub id: Option<MemberId>,
    pub leader: Option<&'a NodeName>,
    /// The joiner's helper answers.
    pub reachable: bool,
    /// Its etcd is stopped, or keeps being started again.
    pub exiting: bool,
    pub fresh_starts: u32,
    /// How far it has come.
    pub position: &'a str,
    /// What was logged during this wait.
    pub joiner_log: &'a [String],
    pub leader_log: &'a [String],
    /// The end of the joiner's log, however old: a process that is not started again says why only once.
    pub last_words: &'a [String],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cause {
    NotStarted,
    Unreachable,
    CertificateRefused,
    RestartingFromZero,
    Slow,
}

pub struct Diagnosis {
    pub summary: String,
    pub quotes: Vec<String>,
}

pub fn diagnose(evidence: &Evidence) -> Diagnosis {
    let Evidence { join: Join { host, url, .. }, position, fresh_starts, .. } = evidence;
    let leader = evidence.leader.map_or("the leader", NodeName::as_str);
    let from_both =
        |signs| [quote(host.as_str(), own(evidence, signs)), quote(leader, about(evidence, signs))].concat();
    let tail = || quote(host.as_str(), evidence.last_words.iter());
    let (summary, quotes) = match cause(evidence) {
        Cause::Unreachable if !evidence.reachable => (format!("{host} is unreachable"), from_both(NETWORK)),
        Cause::Unreachable => (
            format!(
                "etcd on {host} ({url}) and its peers are unreachable for each other; 2380/tcp must be open both ways"
            ),
            from_both(NETWORK),
        ),
        Cause::CertificateRefused => (
            format!(
                "a certificate is refused between {host} and {leader}; each must come from etcd's CA, be in date, \
                 and name the address that its host's connections come from"
            ),
            from_both(CERTIFICATE),
        ),
        Cause::RestartingFromZero => (
            format!(
                "the snapshot for {host} keeps restarting from zero ({} attempts); a gap of 5 s in the link ends one",
                fresh_starts + 1
            ),
            from_both(&["snapshot"]),
        ),
        Cause::NotStarted => {
            let fatal = quote(host.as_str(), matching(evidence.last_words, FATAL));
            (format!("etcd on {host} has not started, or keeps exiting"), if fatal.is_empty() { tail() } else { fatal })
        }
        Cause::Slow => (format!("etcd on {host} runs and reports no fault, but is slow: {position}"), tail()),
    };
    Diagnosis { summary, quotes }
}

fn cause(evidence: &Evidence) -> Cause {
    let joiner_says = |signs| own(evidence, signs).next().is_some();
    let leader_says = |signs| about(evidence, signs).next().is_some();
    if !evidence.reachable {
        Cause::Unreachable
    } else if joiner_says(CERTIFICATE) || leader_says(CERTIFICATE) {
        // A refused joiner also exits, and says that it cannot fetch the cluster.
        Cause::CertificateRefused
    } else if evidence.fresh_starts > 1 {
        Cause::RestartingFromZero
    } else if joiner_says(NETWORK) {
        Cause::Unreachable
    } else if evidence.exiting {
        // The leader cannot reach a stopped member either, so its word counts only after this.
        Cause::NotStarted
    } else if leader_says(NETWORK) {
        Cause::Unreachable
    } else {
        Cause::Slow
    }
}

fn matching<'a>(log: &'a [String], signs: &'a [&str]) -> impl Iterator<Item = &'a String> {
    log.iter().filter(|line| signs.iter().any(|sign| line.contains(sign)))
}

fn own<'a>(evidence: &'a Evidence, signs: &'a [&str]) -> impl Iterator<Item = &'a String> {
    matching(evidence.joiner_log, signs)
}

/// The leader's lines that name the joiner: it also logs other peers and clients.
fn about<'a>(evidence: &'a Evidence, signs: &'a [&str]) -> impl Iterator<Item = &'a String> {
    let authority = evidence.join.url.as_str().rsplit('/').next().unwrap_or_default();
    let address = authority.rsplit_once(':').map_or(authority, |(address, _)| address).trim_matches(['[', ']']);
    let id = evidence.id.map(|id| id.to_string());
    matching(evidence.leader_log, signs)
        .filter(move |line| mentions(line, address) || id.as_ref().is_some_and(|id| mentions(line, id)))
}

/// Whether `word` stands by itself, so that 10.0.0.1 is not found in 10.0.0.12.
fn mentions(line: &str, word: &str) -> bool {
    let continues = |letter: char| letter.is_ascii_alphanumeric();
    line.match_indices(word)
        .any(|(at, _)| !line[..at].ends_with(continues) && !line[at + word.len()..].starts_with(continues))
}

/// The last few different lines.
fn quote<'a>(host: &str, lines: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut quotes: Vec<String> = Vec::new();
    for line in lines {
        let quoted = format!("{host}: {}", log::quote(line));
        quotes.retain(|earlier| *earlier != quoted);
        quotes.push(quoted);
    }
    quotes.split_off(quotes.len().saturating_sub(QUOTES_PER_HOST))
}

#[cfg(test)]
mod tests {
    use quorate_model::cluster::PeerUrl;

    use super::*;

    const NO_CLUSTER: &str = r#"{"level":"fatal","msg":"discovery failed","error":"cannot fetch cluster info from peer urls: could not retrieve cluster information from the given URLs"}"#;
    const WRONG_SOURCE: &str = r#"{"level":"warn","msg":"rejected connection on peer endpoint","remote-addr":"198.18.2.17:40112","error":"x509: certificate is valid for 198.18.1.17, not 198.18.2.17"}"#;
    const NO_DIAL: &str = r#"{"level":"warn","msg":"prober detected unhealthy status","remote-peer-id":"abc123","error":"dial tcp 198.18.1.17:2380: i/o timeout"}"#;
    const DISK_FULL: &str =
        r#"12:00:01 etcd[7]: {"level":"fatal","msg":"failed to create WAL","error":"no space left on device"}"#;

    fn judge(joiner: &[&str], leader: &[&str], adjust: fn(&mut Evidence)) -> (Cause, Vec<String>) {
        let url = PeerUrl::reported_by_etcd("https://198.18.1.17:2380".into());
        let join = Join { host: "n2".parse().unwrap(), url, voters: 1, replaces: None };
        let lines = |log: &[&str]| log.iter().map(ToString::to_string).collect::<Vec<_>>();
        let (joiner, leader, name) = (lines(joiner), lines(leader), "n1".parse().unwrap());
        let mut evidence = Evidence {
            join: &join,
            id: Some(MemberId(0xabc123)),
            leader: Some(&name),
            reachable: true,
            exiting: false,
            fresh_starts: 0,
            position: "",
            joiner_log: &joiner,
            leader_log: &leader,
            last_words: &joiner,
        };
        adjust(&mut evidence);
        (cause(&evidence), diagnose(&evidence).quotes)
    }

    #[test]
    fn a_refused_certificate_explains_a_joiner_that_exits() {
        let (cause, quotes) = judge(&[NO_CLUSTER], &[WRONG_SOURCE, WRONG_SOURCE], |evidence| evidence.exiting = true);
        assert_eq!(cause, Cause::CertificateRefused);
        let line =
            "n1: rejected connection on peer endpoint: x509: certificate is valid for 198.18.1.17, not 198.18.2.17";
        assert_eq!(quotes, [line]);
    }

    #[test]
    fn a_block_in_either_direction_or_a_dead_host_is_unreachable() {
        assert_eq!(judge(&[NO_CLUSTER], &[], |evidence| evidence.exiting = true).0, Cause::Unreachable);
        assert_eq!(judge(&[], &[], |evidence| evidence.reachable = false).0, Cause::Unreachable);
        let line = "n1: prober detected unhealthy status: dial tcp 198.18.1.17:2380: i/o timeout";
        assert_eq!(judge(&[], &[NO_DIAL], |_| ()), (Cause::Unreachable, vec![line.to_owned()]));
    }

    #[test]
    fn a_stopped_member_is_not_blamed_on_the_network() {
        let (cause, quotes) =
            judge(&[DISK_FULL, "etcd.service: Failed"], &[NO_DIAL], |evidence| evidence.exiting = true);
        assert_eq!(cause, Cause::NotStarted);
        assert_eq!(quotes, ["n2: failed to create WAL: no space left on device"]);
    }

    #[test]
    fn a_snapshot_that_keeps_beginning_again_is_named() {
        assert_eq!(judge(&[], &[NO_DIAL], |evidence| evidence.fresh_starts = 3).0, Cause::RestartingFromZero);
    }

    #[test]
    fn what_the_leader_says_of_others_is_ignored() {
        let others = [WRONG_SOURCE, NO_DIAL].map(|line| line.replace("1.17", "1.170").replace("abc123", "abc1234"));
        let (cause, quotes) = judge(&["plain\x1b[2J"], &[&others[0], &others[1]], |_| ());
        assert_eq!((cause, quotes), (Cause::Slow, vec!["n2: plain [2J".to_owned()]));
    }
}
