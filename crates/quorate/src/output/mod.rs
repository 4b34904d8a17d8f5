//! All that people read: progress while steps run, and findings, plans and tables around it.

pub mod diagnosis;
pub mod document;
pub mod findings;
mod lines;
mod live;
pub mod matrix;
pub mod outcome;
pub mod overview;
pub mod progress;
pub mod style;
#[cfg(test)]
mod tests;
pub mod text;
pub mod timings;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use quorate_planner::plan::Plan;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::output::progress::Event;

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
    std::io::stderr().write_all(text.as_bytes()).ok();
}

/// Writes to standard output, at once.
pub fn result(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}

/// Replaces what a terminal shows. Each line is cleared as it is written, so that nothing flickers.
pub fn redraw(text: &str) -> io::Result<()> {
    let height = usize::from(console::Term::stdout().size().0);
    let mut lines: Vec<&str> = text.lines().collect();
    // The last line tells the time, so it stays.
    lines.drain(height.saturating_sub(1).min(lines.len().saturating_sub(1))..lines.len().saturating_sub(1));
    result(&format!("\x1b[H\x1b[2K{}\x1b[J", lines.join("\n\x1b[2K")))
}

/// Hosts and pods write some of what is shown, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() && c != '\n' && c != '\t' { '\u{fffd}' } else { c }).collect()
}
