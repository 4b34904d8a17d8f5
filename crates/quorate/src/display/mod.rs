//! All that people read: progress while steps run, and findings, plans and tables around it.

mod lines;
mod live;
pub mod text;

use std::io::IsTerminal;
use std::time::Duration;

use quorate_core::plan::Plan;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::progress::Event;

const TICK: Duration = Duration::from_millis(100);

trait Screen {
    fn show(&mut self, event: Event);
    fn tick(&mut self);
}

/// Shows on standard error what `work` reports: live on a terminal, and as plain lines elsewhere.
pub async fn showing<T>(plan: &Plan, work: impl AsyncFnOnce(UnboundedSender<Event>) -> T) -> T {
    let is_terminal = std::io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
    let mut screen: Box<dyn Screen> =
        if is_terminal { Box::new(live::Live::new(plan)) } else { Box::new(lines::Lines::new()) };
    let (sender, mut events) = unbounded_channel();
    let mut work = std::pin::pin!(work(sender));
    let mut ticks = tokio::time::interval(TICK);
    let result = loop {
        tokio::select! {
            result = &mut work => break result,
            Some(event) = events.recv() => screen.show(event),
            _ = ticks.tick() => screen.tick(),
        }
    };
    while let Ok(event) = events.try_recv() {
        screen.show(event);
    }
    result
}

/// Writes to standard error. A closed pipe must not end a run halfway, as `eprint!` would.
pub fn note(text: &str) {
    use std::io::Write;
    std::io::stderr().write_all(text.as_bytes()).ok();
}

/// Hosts and pods write some of what is shown, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() && c != '\n' && c != '\t' { '\u{fffd}' } else { c }).collect()
}
