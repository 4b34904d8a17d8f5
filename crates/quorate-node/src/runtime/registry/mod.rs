//! Asks registries for an image's manifest, on a host that may not have containerd yet.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use quorate_model::rpc::ProbePull;
use quorate_model::rpc::registry::Answer;
use quorate_shared::http::registry::Registry;

use crate::sys::state::HostState;

pub async fn probe(state: Arc<HostState>, request: ProbePull) -> Result<Vec<Answer>> {
    let mut answers = Vec::new();
    for source in &request.sources {
        let registry = Registry::new(&state.path("/"), source.clone(), request.proxy.clone())?;
        match registry.probe(request.image.as_deref()).await {
            Ok(()) => {
                answers.push(Answer { failure: None, detail: "ok".to_owned() });
                break;
            }
            Err((failure, detail)) => {
                // Some of it is a server's own text, which must not steer the operator's terminal.
                let detail = detail.chars().filter(|letter| !letter.is_control()).take(300).collect();
                answers.push(Answer { failure: Some(failure), detail });
            }
        }
    }
    Ok(answers)
}
