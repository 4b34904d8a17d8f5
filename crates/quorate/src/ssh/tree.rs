//! Who sends one file to whom: the operator to the first host, and each host that has it to a few more.

use std::collections::BTreeSet;

use quorate_model::base::NodeName;
use tokio::sync::watch;

/// How many hosts one serves at once.
const FAN_OUT: usize = 3;
/// After so many relays have failed a host, it asks the operator, since a firewall would make all fail.
const TRIES: usize = 2;

pub struct Tree<Offer>(watch::Sender<State<Offer>>);

struct State<Offer> {
    relays: Vec<Relay<Offer>>,
    is_operator_sending: bool,
}

struct Relay<Offer> {
    name: NodeName,
    offer: Offer,
    serving: usize,
}

/// The right to get the file from one source. Others may wait until it is dropped.
pub struct Turn<'a, Offer> {
    tree: &'a Tree<Offer>,
    /// `None` is the operator.
    pub relay: Option<(NodeName, Offer)>,
}

impl<Offer> Default for Tree<Offer> {
    fn default() -> Self {
        Self(watch::Sender::new(State { relays: Vec::new(), is_operator_sending: false }))
    }
}

impl<Offer: Clone> Tree<Offer> {
    pub fn add(&self, name: NodeName, offer: Offer) {
        self.0.send_modify(|state| {
            state.relays.retain(|relay| relay.name != name);
            state.relays.push(Relay { name, offer, serving: 0 });
        });
    }

    pub fn is_bare(&self) -> bool {
        self.0.borrow().relays.is_empty()
    }

    /// `failed` has the relays that have failed whoever asks.
    pub async fn turn(&self, failed: &BTreeSet<NodeName>) -> Turn<'_, Offer> {
        let (mut changes, mut chosen) = (self.0.subscribe(), None);
        loop {
            self.0.send_if_modified(|state| {
                chosen = state.choose(failed);
                false
            });
            if let Some(relay) = chosen.take() {
                return Turn { tree: self, relay };
            }
            changes.changed().await.ok();
        }
    }
}

impl<Offer: Clone> State<Offer> {
    /// `None` means to wait.
    fn choose(&mut self, failed: &BTreeSet<NodeName>) -> Option<Option<(NodeName, Offer)>> {
        let has_given_up = failed.len() >= TRIES;
        let usable = self.relays.iter_mut().filter(|relay| !has_given_up && !failed.contains(&relay.name));
        match usable.min_by_key(|relay| relay.serving) {
            Some(relay) => (relay.serving < FAN_OUT).then(|| {
                relay.serving += 1;
                Some((relay.name.clone(), relay.offer.clone()))
            }),
            None if self.is_operator_sending && !has_given_up => None,
            None => {
                self.is_operator_sending = true;
                Some(None)
            }
        }
    }
}

impl<Offer> Drop for Turn<'_, Offer> {
    fn drop(&mut self) {
        self.tree.0.send_modify(|state| match &self.relay {
            None => state.is_operator_sending = false,
            Some((name, _)) => {
                let own = state.relays.iter_mut().filter(|relay| relay.name == *name);
                own.for_each(|relay| relay.serving = relay.serving.saturating_sub(1));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use quorate_model::testing::name;

    use super::*;

    #[tokio::test]
    async fn a_dead_relay_costs_the_operator_one_more_copy() {
        let (tree, failed) = (Tree::default(), BTreeSet::from([name("n1")]));
        tree.add(name("n1"), ());
        let second = tree.turn(&failed).await;
        assert!(second.relay.is_none() && tree.turn(&failed).now_or_never().is_none());
        tree.add(name("n2"), ());
        assert_eq!(tree.turn(&failed).await.relay, Some((name("n2"), ())));
    }
}
