//! What `doctor` prints: the findings by cause, the paths that fail, and what was looked at.

use quorate_model::base::{Finding, counted};
use quorate_planner::diagnose::Examination;
use quorate_planner::diagnose::active::Trial;

use super::style::{Style, Tone};
use super::{findings, matrix};

pub fn text(found: &[Finding], examination: &Examination, trial: Option<&Trial>, style: Style) -> String {
    let parts = [findings::by_cause(found, style), matrix::text(&examination.path_results(), style)];
    let mut text: String = parts.iter().filter(|part| !part.is_empty()).map(|part| format!("{part}\n")).collect();
    let certificates = examination.hosts.values().map(|host| host.certificates.found.len()).sum();
    let hosts = match examination.silent.len() {
        0 => counted(examination.hosts.len(), "host"),
        silent => format!("{} of {} hosts", examination.hosts.len(), examination.hosts.len() + silent),
    };
    let (members, paths) =
        (counted(examination.etcd().members().len(), "etcd member"), counted(examination.paths.len(), "path"));
    text += &style.line(&format!("Examined {hosts}, {members}, {} and {paths}.", counted(certificates, "certificate")));
    if let Some(trial) = trial {
        let (paths, nodes) = (counted(trial.pods.len(), "path"), counted(trial.dns.len(), "node"));
        text += &style.line(&format!("Tested {paths} between pods, and Services and DNS from {nodes}."));
    }
    let causes = || found.iter().filter(|finding| finding.follows_from.is_none() && !finding.waived);
    let errors = causes().filter(|finding| finding.is_error()).count();
    let symptoms = found.iter().filter(|finding| finding.follows_from.is_some()).count();
    let Some(first) = causes().next() else { return text + &style.paint("Nothing is wrong.", Tone::Good) + "\n" };
    let counts = [(errors, "error"), (symptoms, "symptom"), (causes().count() - errors, "warning")];
    let counts: Vec<String> =
        counts.into_iter().filter(|(count, _)| *count > 0).map(|(count, noun)| counted(count, noun)).collect();
    text + &style.line(&format!("{}. More: quorate explain {}", counts.join(", "), first.code))
}
