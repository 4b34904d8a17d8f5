//! `adopt HOST`: the cluster file for a cluster that kubeadm or kubespray made.

use quorate_model::base::{Finding, Severity, any_error};
use quorate_model::cluster::settings;
use quorate_model::observed::Observation;
use quorate_model::spec;
use quorate_model::spec::{Loaded, Origins};
use quorate_planner::check::{adopted, half_installed};
use quorate_planner::resolve::validate;

use super::one_host;
use crate::input::options::{Format, Options};
use crate::output::outcome::{Outcome, Report, Status};
use crate::output::{note, printable};

pub async fn run(target: &str, options: &Options, report: &mut Report) -> Outcome {
    let (fleet, observed) = one_host::whole_cluster(target, options, report).await?;
    fleet.close().await;
    // Neither keeps the rest of the cluster from being described.
    let troubles = observed.unreachable.values().cloned().chain(half_installed::findings(&observed));
    report.add(troubles.map(|finding| Finding { severity: Severity::Warning, ..finding }));
    let Some((adoption, spec)) = observed
        .adoption
        .as_ref()
        .zip(quorate_planner::resolve::adopted::describe::describe(&observed, &fleet.logins()))
    else {
        return Err(report.refuse(adopted::nothing_to_adopt(&observed, target)));
    };
    let lines: String = adoption.report.iter().map(|setting| format!("{setting}\n")).collect();
    note(&printable(&format!("The cluster {}, which {} made:\n{lines}", spec.name, adoption.maker)));

    let loaded = Loaded { spec, origins: Origins::default() };
    report.add(obstacles(&loaded, &observed));
    // Also with an error, since editing the file may be the way past it.
    match options.output {
        Format::Text => report.text = spec::to_yaml(&loaded.spec, false),
        Format::Json => report.document = Some(spec::to_json(&loaded.spec)),
    }
    Ok(if any_error(&report.findings) { Status::Refused } else { Status::Done })
}

/// What `plan` would say of the cluster, or else of the file.
fn obstacles(loaded: &Loaded, observed: &Observation) -> Vec<Finding> {
    let (blockers, Loaded { spec, origins }) = (adopted::blockers(observed), loaded);
    if !blockers.is_empty() {
        return blockers;
    }
    let settings = settings::resolve(spec, observed.running().map(|claim| &claim.settings));
    let blind = observed.adoption.as_deref().and_then(adopted::without_api);
    [validate::spec_findings(loaded), validate::settings_findings(spec, origins, &settings), Vec::from_iter(blind)]
        .concat()
}
