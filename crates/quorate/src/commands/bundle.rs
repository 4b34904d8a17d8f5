//! `bundle DIR`: all that the cluster needs, for hosts and operators without internet.

use std::collections::BTreeSet;

use quorate_model::base::{counted, list, megabytes};
use quorate_model::observed::Observation;
use quorate_model::spec::Loaded;
use quorate_planner::render::bundle;
use quorate_planner::resolve::{resolve, validate};

use crate::artifacts::bundle::{Order, gather};
use crate::artifacts::directory;
use crate::commands::cli::Bundle;
use crate::observe::registries;
use crate::output::document::{self, Answer};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::workflow::assess::{Purpose, look};
use crate::workflow::versions;
use crate::workflow::{Job, carry_out};
use quorate_planner::resolve::{kept, route};

pub async fn run(job: &Job<'_>, request: &Bundle, report: &mut Report) -> Outcome {
    let Loaded { spec, origins } = &job.loaded;
    if let Some(image) = request.image.iter().find(|image| bundle::names_of(image).is_none()) {
        return Err(Stop::Input(format!("--image takes a name such as docker.io/library/nginx:1.29, not {image:?}")));
    }
    report.add(validate::spec_findings(&job.loaded));
    report.gate()?;
    let asks_hosts = request.arch.is_empty();
    let observed = if asks_hosts { look(job, Purpose::Plan, report).await? } else { Observation::default() };
    let spec = &versions::with_what_upgrade_needs(spec.clone(), &observed, None);
    let resolved = resolve(spec, origins, &observed);
    let mut cluster = resolved.cluster;
    report.add(validate::settings_findings(spec, origins, &cluster.settings));
    cluster.settings.proxy = None;
    report.add(registries::complete(&mut cluster, &job.loaded, &job.fleet, &observed).await);
    report.gate()?;
    job.fleet.close().await;

    let of_hosts = observed.facts.values().map(|facts| facts.platform.arch);
    let arches: BTreeSet<_> = request.arch.iter().copied().chain(of_hosts).collect();
    kept::of_settings(spec, origins, &mut cluster);
    let mut staged = cluster.clone();
    route::follow(&mut staged, &observed, &directory::at_hand(&request.folder));
    let images =
        staged.stages().flat_map(|stage| bundle::images(&stage, &observed)).chain(request.image.clone()).collect();
    let on_the_way = route::programs_on_the_way(&staged, &observed);
    let order = Order {
        cluster: &cluster,
        arches: &arches,
        images,
        on_the_way,
        skipped: &request.skip,
        artifacts: &spec.artifacts,
    };
    report.add(bundle::unknown_values(&cluster, &observed));
    let gathered = carry_out::downloading(async |progress| gather(&request.folder, order, progress).await).await;
    report.timings.phase("download", "Gather the files");
    let gathered =
        gathered.ok_or_else(|| Stop::Failed("interrupted. The same command goes on from here.".to_owned()))?;
    let (checksums, warnings) = gathered.map_err(|finding| report.refuse(finding))?;
    report.add(warnings);

    let size = |path: &String| request.folder.join(path).metadata().map_or(0, |file| file.len());
    let file = |(path, sha256): (&String, &String)| document::BundledFile {
        path: path.clone(),
        bytes: size(path),
        sha256: sha256.clone(),
    };
    report.json.result = Answer::Bundle { files: checksums.0.iter().map(file).collect() };
    let (files, bytes) = (counted(checksums.0.len(), "file"), megabytes(checksums.0.keys().map(size).sum()));
    let (folder, kubernetes) = (request.folder.display(), cluster.settings.versions.kubernetes);
    report.say(format!("{folder} holds Kubernetes {kubernetes} for {}: {files}, {bytes}.", list(&arches)));
    report.say("To use it, name it in `artifacts.directory`.");
    Ok(Status::Done)
}
