//! Progress as plain lines, for logs: `[  12.3s] HOST VERB KIND: TEXT`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Screen, note, printable};
use crate::output::progress::{Event, Verb};

/// A step says what it waits for at most this often.
const QUIET: Duration = Duration::from_secs(2);
/// And at least this often, so that no wait is silent.
const REMINDER: Duration = Duration::from_secs(30);

struct Running {
    spoke_at: Instant,
    said: String,
    latest: Option<Event>,
}

pub struct Lines {
    began: Instant,
    running: BTreeMap<usize, Running>,
}

impl Lines {
    pub fn new() -> Self {
        Self { began: Instant::now(), running: BTreeMap::new() }
    }
}

fn print(began: Instant, event: &Event) {
    let host = event.host.as_ref().map_or("-", |host| host.as_str());
    let verb = format!("{:?}", event.verb).to_lowercase();
    note(&format!(
        "[{:6.1}s] {host} {verb} {}: {}\n",
        began.elapsed().as_secs_f64(),
        event.kind,
        printable(&event.text)
    ));
}

impl Screen for Lines {
    fn show(&mut self, event: Event) {
        if event.verb != Verb::Wait {
            print(self.began, &event);
        }
        if matches!(event.verb, Verb::Done | Verb::Fail) {
            self.running.remove(&event.step);
            return;
        }
        let fresh = || Running { spoke_at: Instant::now(), said: String::new(), latest: None };
        let running = self.running.entry(event.step).or_insert_with(fresh);
        running.latest = (event.verb == Verb::Wait).then_some(event);
    }

    fn tick(&mut self) {
        for running in self.running.values_mut() {
            let Some(event) = &running.latest else { continue };
            if running.spoke_at.elapsed() >= if event.text == running.said { REMINDER } else { QUIET } {
                print(self.began, event);
                (running.spoke_at, running.said) = (Instant::now(), event.text.clone());
            }
        }
    }
}
