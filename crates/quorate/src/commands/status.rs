//! `status`: the hosts and etcd's members as they are now.

use quorate_model::base::split_image;
use quorate_model::base::version_in;
use quorate_model::cluster::Package;
use quorate_model::observed::DNS_DEPLOYMENT;
use std::time::Duration;

use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::observed::{EtcdView, trust};
use quorate_model::stored::backup;
use quorate_planner::check;
use quorate_planner::diagnose::overview::Overview;
use quorate_planner::diagnose::{Examination, services};
use quorate_planner::resolve::validate;
use quorate_shared::clock;
use time::OffsetDateTime;
use tokio::time::{Instant, sleep};

use crate::observe::{backups, doctor};
use crate::output::document::Answer;
use crate::output::outcome::{Outcome, Report, Status};
use crate::output::style::Style;
use crate::output::{findings, matrix, overview};
use crate::workflow::Job;
use crate::{observe, output};
use quorate_planner::render::adopted::objects;

const REFRESH: Duration = Duration::from_secs(2);
/// Probes show in etcd's log, and certificates seldom change.
const DEEP_EVERY: Duration = Duration::from_secs(30);

pub async fn run(job: &Job<'_>, report: &mut Report) -> Outcome {
    let examination = look(job, None, Style::stdout(), report).await;
    // Showing a cluster in trouble is success; seeing nothing is not.
    Ok(if examination.hosts.is_empty() { Status::Refused } else { Status::Done })
}

/// Until Ctrl-C. A terminal is drawn over, and anything else gets each state that differs from the last.
pub async fn watch(job: &Job<'_>, outer: &Report) -> Outcome {
    let (mut deep, mut shown): (Option<(Instant, Examination)>, _) = (None, String::new());
    let frames = async {
        loop {
            let (style, mut report) = (Style::stdout(), Report { waivers: outer.waivers.clone(), ..Report::default() });
            deep.take_if(|(at, _)| at.elapsed() >= DEEP_EVERY);
            let examination = look(job, deep.as_ref().map(|(_, earlier)| earlier), style, &mut report).await;
            deep.get_or_insert((Instant::now(), examination));
            let frame = report.screen.clone() + &findings::headlines(&report.unshown(), style);
            let (hour, minute, second) = OffsetDateTime::now_utc().to_hms();
            let time = format!("At {hour:02}:{minute:02}:{second:02} UTC.");
            let written = match style.columns {
                Some(_) => output::redraw(&format!("{frame}{time} Ctrl-C ends this.")),
                None if frame == shown => Ok(()),
                None => output::result(&format!("{frame}{time}\n\n")),
            };
            if written.is_err() {
                return;
            }
            shown = frame;
            sleep(REFRESH).await;
        }
    };
    tokio::select! {
        () = frames => {}
        _ = tokio::signal::ctrl_c() => output::note("\n"),
    }
    Ok(Status::Done)
}

/// Takes the paths, Services and certificates from `earlier`, if there is one.
async fn look(job: &Job<'_>, earlier: Option<&Examination>, style: Style, report: &mut Report) -> Examination {
    let (spec, origins, fleet) = (&job.loaded.spec, &job.loaded.origins, &job.fleet);
    let observed = observe::afresh(fleet).await;
    report.add(check::identity::unreachable(spec, &observed));
    report.add(check::identity::findings(spec, origins, &observed));
    report.add(trust::findings(&observed));
    report.add(check::identity::unlisted(spec, &observed));
    report.add(no_quorum(&observed.etcd));
    report.add(validate::even_voters(spec, observed.etcd.quorum().voters));

    let mut examination = Examination::of(&observed, clock::now());
    let api = observe::api(fleet, &observed);
    examination.addons = doctor::addons(&api).await;
    if let Some(earlier) = earlier {
        for (name, host) in &earlier.hosts {
            examination.hosts.entry(name.clone()).and_modify(|now| now.certificates = host.certificates.clone());
        }
        examination.services.clone_from(&earlier.services);
        let is_seen = |name: &NodeName| observed.facts.contains_key(name);
        examination
            .paths
            .extend(earlier.paths.iter().filter(|(path, _)| is_seen(&path.from) && is_seen(&path.to)).cloned());
    } else {
        let mut network = examination.clone();
        let services = doctor::dial_services(fleet, &api, observed.nodes.as_ref());
        examination.services = tokio::join!(
            services,
            doctor::list_certificates(fleet, &mut examination),
            doctor::probe_paths(fleet, &mut network)
        )
        .0
        .unwrap_or_default();
        // As they are judged now, since a server that was stopped may run at the next look.
        examination.paths = network.path_results().into_iter().collect();
    }
    report.add(examination.services.iter().filter_map(|(name, faults)| services::finding(faults, name)));
    report.add(doctor::unfinished(fleet, &observed).await);
    report.add(examination.dropped.clone());
    let backups = backups::standings(fleet, &observed).await;
    report.add(backups.iter().filter_map(|(host, own)| own.finding(host, clock::now())));
    let last_backup = backup::latest(&backups);
    let (mut overview, results) =
        (Overview { last_backup, ..Overview::of(spec, &observed, &examination) }, examination.path_results());
    let dns = api.try_get::<serde_json::Value>(DNS_DEPLOYMENT).await.ok().flatten().unwrap_or_default();
    let dns = objects::image(&dns).and_then(|image| version_in(split_image(image).1));
    overview.versions.extend(dns.map(|version| (Package::Dns, [version].into())));
    report.add(validate::end_of_life(observed.versions_that_run(), examination.now));
    report.screen = overview::text(&overview, examination.now, style);
    report
        .screen
        .extend(Some(matrix::text(&results, style)).filter(|text| !text.is_empty()).map(|text| format!("\n{text}")));
    report.json.result = Answer::Status(Box::new(overview));
    report.json.paths = Some(matrix::json(&results));
    examination
}

fn no_quorum(view: &EtcdView) -> Option<Finding> {
    let is_lost = !view.has_quorum() && view.hosts.values().any(|local| local.data.is_some());
    let fix = "`quorate doctor` names the cause, and `quorate recover` regains it";
    is_lost.then(|| Code::NoQuorum.error("etcd has no quorum, so the cluster is not writable", fix))
}
