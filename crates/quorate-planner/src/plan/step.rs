//! Steps are data: `plan` prints them and `apply` runs them.

use std::collections::BTreeSet;

use quorate_model::base::NodeName;
use quorate_model::observed::Quorum;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Action, Disruption, Loss};
use crate::render::change::FileChange;

/// A step's place in its plan. A step depends only on earlier ones.
pub type StepId = usize;

#[derive(Clone, Debug)]
pub struct Step {
    pub id: StepId,
    pub host: Option<NodeName>,
    pub action: Action,
    /// It runs only if all of these succeeded.
    pub needs: BTreeSet<StepId>,
    /// It waits for these, however they end.
    pub after: BTreeSet<StepId>,
    /// etcd once the step is done, where the step bears on it.
    pub quorum: Option<Quorum>,
    pub disruption: Option<Disruption>,
    /// What else it deletes, which is made again or holds no data.
    pub deletes: Vec<String>,
    /// The objects of an add-on that it creates, changes or deletes. Only their names, so no Secret shows.
    pub objects: Vec<String>,
    /// It runs only with `--confirm`, and may lose nothing but these.
    pub losses: Vec<Loss>,
}

/// A step as JSON has it.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct StepView {
    id: StepId,
    kind: &'static str,
    host: Option<NodeName>,
    summary: String,
    needs: Vec<StepId>,
    after: Vec<StepId>,
    restarts: Vec<&'static str>,
    files: Vec<FileView>,
    quorum: Option<Quorum>,
    disruption: Option<String>,
    deletes: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    objects: Vec<String>,
    losses: Vec<String>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
struct FileView {
    path: String,
    new: bool,
    diff: String,
}

impl Step {
    /// With its IDs counted on from `first`, for a command that runs several plans.
    pub fn view(&self, first: StepId) -> StepView {
        let file = |change: &FileChange| FileView {
            path: change.after.path.clone(),
            new: change.before.is_none(),
            diff: change.diff(),
        };
        StepView {
            id: first + self.id,
            kind: self.action.kind(),
            host: self.host.clone(),
            summary: self.action.summary(),
            needs: self.needs.iter().map(|id| first + id).collect(),
            after: self.after.iter().map(|id| first + id).collect(),
            restarts: Vec::from_iter(self.action.restarts()),
            files: self.action.files().iter().map(file).collect(),
            quorum: self.quorum,
            disruption: self.disruption.as_ref().map(Disruption::to_string),
            deletes: self.deletes.clone(),
            objects: self.objects.clone(),
            losses: self.losses.iter().map(Loss::to_string).collect(),
        }
    }
}
