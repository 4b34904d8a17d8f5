//! A recovery in words, for the operator to agree to.

use quorate_model::base::{ETCD_KEPT_DIR, list};
use quorate_model::cluster::Member;
use quorate_model::stored::Loss;

use super::{Method, Rebuild, Recovery, Way, stand_ins};

/// A member that never started has no name, only an address.
pub fn label(member: &Member) -> String {
    if member.name.is_empty() {
        format!("the unstarted member at {}", list(&member.peer_urls))
    } else {
        member.name.escape_debug().to_string()
    }
}

impl Recovery {
    /// The steps, in order.
    pub fn summary(&self) -> Vec<String> {
        let others = list(&self.set_aside);
        let for_others = |text: String| (!self.set_aside.is_empty()).then_some(text);
        let set_aside = for_others(format!("stop etcd on {others}, and move its data to {ETCD_KEPT_DIR}"));
        match &self.way {
            Way::Tidy { unfinished } => {
                let finish = unfinished.iter().map(|host| format!("take an interrupted recovery's rules off {host}"));
                finish.chain(set_aside).collect()
            }
            Way::Start { hosts } => set_aside.into_iter().chain([format!("start etcd on {}", list(hosts))]).collect(),
            Way::Rebuild(rebuild) => {
                let stop = for_others(format!("stop etcd on {others}"));
                let keep = for_others(format!("move etcd's data on {others} to {ETCD_KEPT_DIR}"));
                stop.into_iter().chain(rebuild.steps()).chain(keep).collect()
            }
        }
    }

    /// What could be lost.
    pub fn risk(&self) -> String {
        let mut sentences: Vec<String> = self.losses.iter().map(Loss::to_string).collect();
        if !self.lossy {
            sentences.push(if self.set_aside.is_empty() || matches!(self.way, Way::Rebuild(_)) {
                "No acknowledged write is lost.".to_owned()
            } else {
                // Old members may have served by themselves for a while, which cannot be seen afterwards.
                let old = list(&self.set_aside);
                format!("The cluster loses nothing. Whatever only {old} held stays in the data that is moved aside.")
            });
        }
        if let Way::Rebuild(Rebuild { unseen, survivor, .. }) = &self.way
            && !unseen.is_empty()
        {
            let unseen = list(unseen);
            sentences.push(format!(
                "Quorate cannot see the data of {unseen}: be sure that etcd is down there, and was not recovered while \
                 {survivor} was cut off. An old member that comes back stops once it reaches any host that answers now."
            ));
        }
        sentences.join(" ")
    }
}

impl Rebuild {
    fn steps(&self) -> Vec<String> {
        let survivor = &self.survivor;
        let mut steps = vec![if self.resumed {
            format!("carry on the interrupted recovery from {survivor}")
        } else {
            format!("copy etcd's data on {survivor}, which has the longest log, to {ETCD_KEPT_DIR}")
        }];
        let leaving = list(self.leaving.iter().map(label));
        match &self.method {
            Method::Force(_) => {
                steps.push(format!("start etcd on {survivor} once with --force-new-cluster, which drops {leaving}"));
            }
            Method::StandIns { .. } => {
                let chosen = stand_ins(&self.leaving, self.id);
                let standing = list(self.leaving.iter().filter(|member| chosen.contains(&member.id)).map(label));
                steps.push(format!("cut {survivor} off from all etcd peers"));
                if !chosen.is_empty() {
                    steps.push(format!("stand in for {standing} on {survivor}, until it has committed its log"));
                }
                if !self.leaving.is_empty() {
                    steps.push(format!("remove {leaving} from etcd, which leaves {survivor} as the only voter"));
                }
                steps.push(format!("take the stand-ins and the firewall rules off {survivor}"));
            }
        }
        steps
    }
}
