//! Why pods do not become ready, from the pods and their events alone.

use quorate_model::observed::objects::{Container, Event, Metadata, Pod, Why};
use quorate_model::spec;

/// A pod may exit once or twice while what it talks to is starting too.
const CRASHES: u64 = 3;

/// In the order of how much each tells.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The registry has no such image or refuses it, or pulling is not allowed.
    ImageMissing,
    /// The registry cannot be reached, which may pass.
    ImagePull,
    Crash {
        container: String,
        restarts: u64,
        /// The log that shows the cause is that of the container before the present one.
        previous: bool,
    },
    /// A webhook, Pod Security or a quota keeps the pod from being made.
    Refused,
    Unschedulable,
    /// The container cannot be made, as when it names a Secret that is missing.
    Container,
    /// A volume or the network cannot be set up. Both are usual for a while.
    Sandbox,
    Probe,
    Pulling,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stuck {
    pub cause: Cause,
    pub namespace: String,
    /// The pod; with `Refused`, what would have made it.
    pub name: String,
    pub node: Option<String>,
    /// One line, with Kubernetes' own words.
    pub message: String,
}

impl Stuck {
    /// For how many seconds it must be seen before it is taken to last. `None` if it never is.
    pub fn lasts_after(&self) -> Option<u64> {
        match &self.cause {
            Cause::ImageMissing => Some(0),
            Cause::Crash { restarts, .. } => (*restarts >= CRASHES).then_some(0),
            Cause::ImagePull | Cause::Refused | Cause::Unschedulable => Some(30),
            Cause::Container => Some(60),
            Cause::Sandbox | Cause::Probe | Cause::Pulling => None,
        }
    }

    /// Whether the kubelet waits for up to five minutes before it tries this pod again.
    pub fn is_backing_off(&self) -> bool {
        matches!(self.cause, Cause::ImageMissing | Cause::ImagePull | Cause::Crash { previous: true, .. })
    }

    pub fn fix(&self) -> &'static str {
        match self.cause {
            Cause::ImageMissing => {
                "correct the image's name or the registry's login, or put the image in the artifacts directory"
            }
            Cause::ImagePull | Cause::Pulling => {
                "let the host reach the registry, or put the image in the artifacts directory"
            }
            Cause::Crash { .. } | Cause::Probe => {
                "mend what its log says, through the add-on's `values` or on the host"
            }
            Cause::Refused => {
                "start or remove the webhook, raise the quota, or for Pod Security set `privileged: true`"
            }
            Cause::Unschedulable => {
                "make room on a node, or change the add-on's tolerations, selector, requests or replicas"
            }
            Cause::Container | Cause::Sandbox => {
                "provide what the message names, in an add-on that is declared earlier"
            }
        }
    }

    pub fn pod_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    /// Where the API has the log that shows a crash.
    pub fn log_path(&self) -> Option<String> {
        let Cause::Crash { container, previous, .. } = &self.cause else { return None };
        Some(format!(
            "{}/log?container={container}&previous={previous}&tailLines=200&limitBytes=200000",
            self.pod_path()
        ))
    }
}

/// Each pod that is not ready for a reason that shows, the most telling first.
pub fn explain(pods: &[Pod], events: &[Event]) -> Vec<Stuck> {
    let is_awaited = |pod: &&Pod| !pod.is_ending() && pod.status.phase != "Succeeded" && !pod.is_ready();
    let stuck = |pod: &Pod| {
        let ((cause, why), node) = (cause_of(pod, events)?, pod.spec.node_name.as_deref());
        let place = node.map(|node| format!(" on {node}")).unwrap_or_default();
        Some(about(&pod.metadata, cause, node, format!("pod {}{place} {why}", pod.metadata.name)))
    };
    let mut all: Vec<Stuck> = pods.iter().filter(is_awaited).filter_map(stuck).collect();
    all.sort();
    all
}

/// Why a ReplicaSet, DaemonSet, StatefulSet or Job could not make its last pod.
pub fn refused(maker: &Metadata, events: &[Event]) -> Option<Stuck> {
    let event =
        latest(maker, events, &["FailedCreate", "SuccessfulCreate"]).filter(|event| event.r#type == "Warning")?;
    let message = format!("{} cannot make a pod: {}", maker.name, event.message);
    Some(about(maker, Cause::Refused, None, message))
}

fn about(object: &Metadata, cause: Cause, node: Option<&str>, message: String) -> Stuck {
    let (namespace, name) = (object.namespace.clone(), object.name.clone());
    let message = spec::printable(&message.split_whitespace().collect::<Vec<_>>().join(" "), 600);
    Stuck { cause, namespace, name, node: node.map(str::to_owned), message }
}

fn latest<'a>(object: &Metadata, events: &'a [Event], reasons: &[&str]) -> Option<&'a Event> {
    let is_about = |event: &&Event| event.involved_object.uid == object.uid && reasons.contains(&event.reason.as_str());
    // Times are in whole seconds, and an event's name ends in the time at which it was first seen.
    events.iter().filter(is_about).max_by_key(|event| (&event.last_timestamp, &event.metadata.name))
}

fn cause_of(pod: &Pod, events: &[Event]) -> Option<(Cause, String)> {
    if let Some(unscheduled) = pod.unscheduled() {
        let why = unscheduled.message.as_deref().unwrap_or_default().split(" preemption:").next().unwrap_or_default();
        return Some((Cause::Unschedulable, format!("fits on no node: {why}")));
    }
    pod.containers().filter_map(|container| of_container(container, pod, events)).min().or_else(|| {
        let reasons = ["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox", "NetworkNotReady", "Unhealthy"];
        let event = latest(&pod.metadata, events, &[&reasons[..], &["Pulling", "Pulled", "Started"]].concat())?;
        let why = &event.message;
        match event.reason.as_str() {
            "Pulled" | "Started" => None,
            "Pulling" => Some((Cause::Pulling, format!("waits for the registry: {why}"))),
            "Unhealthy" => Some((Cause::Probe, format!("runs and is not ready: {why}"))),
            _ => Some((Cause::Sandbox, format!("cannot be set up: {why}"))),
        }
    })
}

fn of_container(container: &Container, pod: &Pod, events: &[Event]) -> Option<(Cause, String)> {
    let &Container { ref state, ref name, ref image, restart_count: restarts, .. } = container;
    let waiting = state.waiting.as_ref().and_then(|why| why.message.as_deref()).unwrap_or_default();
    let crash = |ending: &Why, previous| {
        let why = format!(
            "fails: {name} exits with status {} ({})",
            ending.exit_code,
            ending.reason.as_deref().unwrap_or_default()
        );
        // A program that could not be started has no log, only this.
        let why = ending.message.as_ref().map_or(why.clone(), |message| format!("{why}: {message}"));
        Some((Cause::Crash { container: name.to_owned(), restarts, previous }, why))
    };
    match container.waits_for() {
        "ErrImageNeverPull" | "InvalidImageName" => {
            Some((Cause::ImageMissing, format!("has no image {image}: {waiting}")))
        }
        "ErrImagePull" | "ImagePullBackOff" => {
            // While it backs off, only an event may still have the registry's answer.
            let own = events.iter().filter(|event| event.involved_object.uid == pod.metadata.uid);
            let mut answers = own.map(|event| event.message.as_str());
            let why = answers
                .rfind(|answer| answer.starts_with("Failed to pull") && answer.contains(image))
                .unwrap_or(waiting);
            let is_final = ["not found", "access denied", "Unauthorized", "Forbidden", "no match for platform"];
            let cause =
                if is_final.iter().any(|words| why.contains(words)) { Cause::ImageMissing } else { Cause::ImagePull };
            Some((cause, format!("cannot pull {image}: {why}")))
        }
        "CrashLoopBackOff" => crash(&container.last_state.terminated.clone().unwrap_or_default(), true),
        "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" => {
            Some((Cause::Container, format!("cannot start {name}: {waiting}")))
        }
        _ => crash(state.terminated.as_ref().filter(|ending| ending.exit_code != 0)?, false),
    }
}
