//! Why pods do not become ready, from the pods and their events alone.

use quorate_model::base::json::{condition, items, text};
use quorate_model::spec;
use serde_json::Value;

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
pub fn explain(pods: &[Value], events: &[Value]) -> Vec<Stuck> {
    let is_awaited = |pod: &&Value| {
        pod["metadata"]["deletionTimestamp"].is_null()
            && pod["status"]["phase"] != "Succeeded"
            && condition(pod, "Ready")["status"] != "True"
    };
    let stuck = |pod: &Value| {
        let (cause, why) = cause_of(pod, events)?;
        let node = pod["spec"]["nodeName"].as_str();
        let place = node.map(|node| format!(" on {node}")).unwrap_or_default();
        Some(about(pod, cause, node, format!("pod {}{place} {why}", text(&pod["metadata"]["name"]))))
    };
    let mut all: Vec<Stuck> = pods.iter().filter(is_awaited).filter_map(stuck).collect();
    all.sort();
    all
}

/// Why a ReplicaSet, DaemonSet, StatefulSet or Job could not make its last pod.
pub fn refused(maker: &Value, events: &[Value]) -> Option<Stuck> {
    let event =
        latest(maker, events, &["FailedCreate", "SuccessfulCreate"]).filter(|event| event["type"] == "Warning")?;
    let message = format!("{} cannot make a pod: {}", text(&maker["metadata"]["name"]), text(&event["message"]));
    Some(about(maker, Cause::Refused, None, message))
}

fn about(object: &Value, cause: Cause, node: Option<&str>, message: String) -> Stuck {
    let [namespace, name] = ["namespace", "name"].map(|field| text(&object["metadata"][field]).to_owned());
    let message = spec::printable(&message.split_whitespace().collect::<Vec<_>>().join(" "), 600);
    Stuck { cause, namespace, name, node: node.map(str::to_owned), message }
}

fn latest<'a>(object: &Value, events: &'a [Value], reasons: &[&str]) -> Option<&'a Value> {
    let is_about = |event: &&Value| {
        event["involvedObject"]["uid"] == object["metadata"]["uid"] && reasons.contains(&text(&event["reason"]))
    };
    // Times are in whole seconds, and an event's name ends in the time at which it was first seen.
    events.iter().filter(is_about).max_by_key(|event| (text(&event["lastTimestamp"]), text(&event["metadata"]["name"])))
}

fn cause_of(pod: &Value, events: &[Value]) -> Option<(Cause, String)> {
    let scheduled = condition(pod, "PodScheduled");
    if scheduled["status"] == "False" {
        let why = text(&scheduled["message"]).split(" preemption:").next().unwrap_or_default();
        return Some((Cause::Unschedulable, format!("fits on no node: {why}")));
    }
    let status = &pod["status"];
    let containers = items(&status["initContainerStatuses"]).iter().chain(items(&status["containerStatuses"]));
    containers.filter_map(|container| of_container(container, pod, events)).min().or_else(|| {
        let reasons = ["FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox", "NetworkNotReady", "Unhealthy"];
        let event = latest(pod, events, &[&reasons[..], &["Pulling", "Pulled", "Started"]].concat())?;
        let why = text(&event["message"]);
        match text(&event["reason"]) {
            "Pulled" | "Started" => None,
            "Pulling" => Some((Cause::Pulling, format!("waits for the registry: {why}"))),
            "Unhealthy" => Some((Cause::Probe, format!("runs and is not ready: {why}"))),
            _ => Some((Cause::Sandbox, format!("cannot be set up: {why}"))),
        }
    })
}

fn of_container(container: &Value, pod: &Value, events: &[Value]) -> Option<(Cause, String)> {
    let (state, name, image) = (&container["state"], text(&container["name"]), text(&container["image"]));
    let waiting = text(&state["waiting"]["message"]);
    let crash = |ending: &Value, previous| {
        let restarts = container["restartCount"].as_u64().unwrap_or(0);
        let why = format!("fails: {name} exits with status {} ({})", ending["exitCode"], text(&ending["reason"]));
        // A program that could not be started has no log, only this.
        let why = ending["message"].as_str().map_or(why.clone(), |message| format!("{why}: {message}"));
        Some((Cause::Crash { container: name.to_owned(), restarts, previous }, why))
    };
    match text(&state["waiting"]["reason"]) {
        "ErrImageNeverPull" | "InvalidImageName" => {
            Some((Cause::ImageMissing, format!("has no image {image}: {waiting}")))
        }
        "ErrImagePull" | "ImagePullBackOff" => {
            // While it backs off, only an event may still have the registry's answer.
            let own = events.iter().filter(|event| event["involvedObject"]["uid"] == pod["metadata"]["uid"]);
            let mut answers = own.map(|event| text(&event["message"]));
            let why = answers
                .rfind(|answer| answer.starts_with("Failed to pull") && answer.contains(image))
                .unwrap_or(waiting);
            let is_final = ["not found", "access denied", "Unauthorized", "Forbidden", "no match for platform"];
            let cause =
                if is_final.iter().any(|words| why.contains(words)) { Cause::ImageMissing } else { Cause::ImagePull };
            Some((cause, format!("cannot pull {image}: {why}")))
        }
        "CrashLoopBackOff" => crash(&container["lastState"]["terminated"], true),
        "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" => {
            Some((Cause::Container, format!("cannot start {name}: {waiting}")))
        }
        _ if state["terminated"]["exitCode"].as_i64().is_some_and(|code| code != 0) => {
            crash(&state["terminated"], false)
        }
        _ => None,
    }
}
