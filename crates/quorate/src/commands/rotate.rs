//! `certs rotate-ca` and `certs rotate-keys`.

use crate::commands::certs::certified;
use quorate_model::base::ENCRYPTION_CHANGE;
use quorate_model::base::Finding;
use quorate_model::base::counted;
use quorate_model::observed::Observation;
use quorate_model::observed::objects::Pod;
use quorate_model::observed::{Object, RESTARTED_AT};
use quorate_model::rpc::Inspect;
use quorate_model::stored::rotation::LASTING_TOKENS;
use std::collections::BTreeSet;

use futures::future::try_join_all;
use quorate_model::base::{Code, Role, Severity};
use quorate_model::rpc::{MakeSharedKeys, ReadRotation, ReadSharedKeys};
use quorate_model::stored::rotation::FORMAT;
use quorate_model::stored::{Phase, Rotation};
use quorate_planner::check;
use quorate_planner::plan::renewal::Certified;
use quorate_shared::x509::authority;

use crate::input::options::Confirm;
use crate::input::supplied;
use crate::output;
use crate::output::document::Answer;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::ssh::Session;
use crate::workflow::Job;
use crate::workflow::as_running::Running;

pub async fn run(job: &Job<'_>, wanted: MakeSharedKeys, all: bool, report: &mut Report) -> Outcome {
    while rotate(job, wanted, all, report).await? != Phase::Retire && all {}
    Ok(Status::Done)
}

fn command(authorities: bool, keys: bool) -> String {
    format!(
        "quorate certs {}",
        if !keys {
            "rotate-ca"
        } else if authorities {
            "rotate-keys --with-ca"
        } else {
            "rotate-keys"
        }
    )
}

/// Those that the operator has to see to after this phase. The pods that it has restarted are marked after `began`.
async fn holders(job: &Job<'_>, observed: &Observation, rotation: &Rotation, began: i64) -> Vec<Finding> {
    let api = crate::observe::api(&job.fleet, observed);
    let mut found = Vec::new();
    if rotation.phase == Phase::Trust && rotation.replaces_authorities() {
        let holds = |pod: &&Pod| {
            let restarted = pod.metadata.annotation(RESTARTED_AT).and_then(|time| time.parse().ok());
            restarted < Some(began)
                && !pod.is_static()
                && !pod.is_finished()
                && !pod.is_ending()
                && pod.spec.mounts_ca()
        };
        let owner = |Pod { metadata, .. }: &Pod| match metadata.owner_references.first() {
            Some(owner) => format!("{} {}/{}", owner.kind, metadata.namespace, owner.name),
            None => format!("Pod {}/{}", metadata.namespace, metadata.name),
        };
        let owners = api.list("/api/v1/pods").await.map(|pods| pods.iter().filter(holds).map(owner).collect());
        found.push(("may trust only the old CA", "restart those that call the API", owners));
    }
    if rotation.phase != Phase::Retire && rotation.replaces_keys() {
        let name = |secret: &Object| format!("Secret {}/{}", secret.metadata.namespace, secret.metadata.name);
        let names = api.list_metadata(LASTING_TOKENS).await.map(|secrets| secrets.iter().map(name).collect());
        found.push(match rotation.phase {
            Phase::Trust => {
                ("will get new tokens", "find every copy of the old ones, which end in the next phase", names)
            }
            _ => ("have new tokens", "replace every copy of the old ones", names),
        });
    }
    let finding = |(what, fix, names): (&str, &str, anyhow::Result<BTreeSet<String>>)| match names {
        Ok(names) if names.is_empty() => None,
        Ok(names) => {
            Some(Code::OldKeysHeld.warning(format!("{} {what}", counted(names.len(), "object")), fix).details(names))
        }
        Err(error) => Some(
            Code::OldKeysHeld
                .warning(format!("the objects that {what} cannot be listed"), fix)
                .detail(format!("{error:#}")),
        ),
    };
    found.into_iter().filter_map(finding).collect()
}

/// Runs the next phase, and says which that was.
async fn rotate(job: &Job<'_>, wanted: MakeSharedKeys, all: bool, report: &mut Report) -> Result<Phase, Stop> {
    let (running, inspected) = certified(job, report).await?;
    let Running { cluster, observed } = &running;
    report.add(check::rotation::obstacles(observed));
    report.gate()?;
    let servers: Vec<Session> =
        cluster.with_role(Role::ControlPlane).filter_map(|host| job.fleet.get(&host.name).ok()).collect();
    let journals = try_join_all(servers.iter().map(|server| server.call(ReadRotation))).await;
    let journals = journals.map_err(|error| report.refuse(error.unreadable()))?;
    let rotation = match (Rotation::next(journals.into_iter().flatten()), &servers[..]) {
        (Some(rotation), _) => rotation,
        (None, [first, ..]) => begin(job, wanted, first, report).await?,
        (None, []) => {
            return Err(report.refuse(Code::KeysMissing.error("no control plane answers", "bring one back")));
        }
    };
    let (authorities, keys) = (rotation.replaces_authorities(), rotation.replaces_keys());
    let again = command(authorities, keys);
    if again != command(wanted.authorities, wanted.keys) {
        return Err(report.refuse(
            Code::RotationUnfinished.error("another rotation has begun", format!("finish it with `{again}`")),
        ));
    }
    // A server that is halfway through a change of encryption reads a copy of the old key.
    let look = || Inspect { look_for: vec![ENCRYPTION_CHANGE.to_owned()], ..Inspect::default() };
    let seen = try_join_all(servers.iter().map(|server| server.call(look())))
        .await
        .map_err(|error| report.refuse(error.unreadable()))?;
    if keys && seen.iter().any(|seen| !seen.present.is_empty()) {
        return Err(report
            .refuse(Code::RotationNotPossible.error("a change of encryption is unfinished", "run `quorate apply`")));
    }
    output::note(&format!("Phase {}.\n", rotation.phase));
    let began = quorate_shared::clock::now();
    let plan = Certified { cluster, observed, keys: &inspected }.rotate(&rotation, !all);
    running.work(job, &again).carry_out(plan, &Confirm::default(), report).await?;
    report.add(holders(job, observed, &rotation, began).await);
    report.json.result = Answer::RotateCa { phase: rotation.phase };
    let (state, of_authorities) = match rotation.phase {
        Phase::Trust => ("The new keys are trusted beside the old.", " Hand out new kubeconfigs."),
        Phase::Sign => (
            "The new keys are in use.",
            " Hand out new kubeconfigs once more, since the old client certificates end next.",
        ),
        Phase::Retire => {
            ("The old keys are gone.", " `quorate kubeconfig --out FILE` gives a kubeconfig for the new CAs.")
        }
    };
    let next = if rotation.phase == Phase::Retire {
        "Take a new backup.".to_owned()
    } else {
        format!("Then run `{again}` again.")
    };
    report.text = format!("{state}{}\n{next}\n", if authorities { of_authorities } else { "" });
    Ok(rotation.phase)
}

/// The new CAs are those that the file names, and fresh ones for the rest.
async fn begin(job: &Job<'_>, wanted: MakeSharedKeys, server: &Session, report: &mut Report) -> Result<Rotation, Stop> {
    let (named, findings) = match wanted.authorities {
        true => supplied::authorities(&job.loaded.spec, &job.loaded.origins, Severity::Error),
        false => Default::default(),
    };
    report.add(findings);
    report.gate()?;
    let mut new = server.call(wanted).await.map_err(|error| report.refuse(error.unreadable()))?;
    let old = server.call(ReadSharedKeys { names: new.keys().cloned().collect() }).await;
    let old = old.map_err(|error| report.refuse(error.unreadable()))?;
    let is_in_use =
        |name: &&String| old.get(*name).is_some_and(|old| authority::overlap(old.expose(), named[*name].expose()));
    if let Some(name) = named.keys().find(is_in_use) {
        let message = format!("`security.authorities` names the {name} that is in use");
        let fix = "name the CA that is to replace it, or leave the field out to have one made";
        return Err(report.refuse(Code::RotationNotPossible.error(message, fix)));
    }
    new.extend(named);
    Ok(Rotation { version: FORMAT, phase: Phase::Trust, finished: false, old, new })
}
