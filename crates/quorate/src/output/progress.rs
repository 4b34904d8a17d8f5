//! What a running step tells the person who waits for it.

use quorate_model::base::NodeName;
use tokio::sync::mpsc::UnboundedSender;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Start,
    Wait,
    Done,
    Fail,
    Undo,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub step: usize,
    pub host: Option<NodeName>,
    pub kind: &'static str,
    pub verb: Verb,
    pub text: String,
}

/// One step's line to the display. Reports are cheap: the display drops repeats and limits the rate.
#[derive(Clone)]
pub struct Progress {
    pub events: UnboundedSender<Event>,
    pub step: usize,
    pub host: Option<NodeName>,
    pub kind: &'static str,
}

impl Progress {
    /// Says what the step is waiting for, and how far that has come.
    pub fn wait(&self, text: impl Into<String>) {
        self.report(Verb::Wait, text);
    }

    pub fn report(&self, verb: Verb, text: impl Into<String>) {
        let event = Event { step: self.step, host: self.host.clone(), kind: self.kind, verb, text: text.into() };
        // The work goes on if the display has gone.
        self.events.send(event).ok();
    }
}
