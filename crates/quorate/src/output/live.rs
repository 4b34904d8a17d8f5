//! Progress on a terminal: a line a host, with its share of steps done and what it is doing now.

use std::collections::BTreeMap;

use console::{Term, style};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use quorate_model::base::NodeName;
use quorate_planner::plan::Plan;

use super::{Screen, printable};
use crate::output::progress::{Event, Verb};

#[derive(Default)]
struct Row {
    total: u64,
    done: u64,
    failed: bool,
    /// What each running step says.
    doing: BTreeMap<usize, String>,
    /// Only while the row fits on the screen.
    bar: Option<ProgressBar>,
}

pub struct Live {
    screen: MultiProgress,
    style: ProgressStyle,
    rows: BTreeMap<Option<NodeName>, Row>,
    height: usize,
}

fn label(host: &Option<NodeName>) -> &str {
    host.as_ref().map_or("cluster", NodeName::as_str)
}

impl Live {
    pub fn new(plan: &Plan) -> Self {
        let mut rows: BTreeMap<Option<NodeName>, Row> = BTreeMap::new();
        for step in &plan.steps {
            rows.entry(step.host.clone()).or_default().total += 1;
        }
        let width = rows.keys().map(|host| label(host).len()).max().unwrap_or(7);
        let template = format!("{{spinner}} {{prefix:{width}.bold}} [{{bar:12}}] {{pos:>2}}/{{len:2}} {{wide_msg}}");
        let style = ProgressStyle::with_template(&template).unwrap_or_else(|_| ProgressStyle::default_spinner());
        let height = usize::from(Term::stderr().size().0).saturating_sub(2).max(1);
        Self { screen: MultiProgress::new(), style: style.progress_chars("=> "), rows, height }
    }
}

impl Screen for Live {
    fn show(&mut self, event: Event) {
        let (text, name) = (printable(&event.text), label(&event.host).to_owned());
        let row = self.rows.entry(event.host).or_default();
        match event.verb {
            Verb::Start | Verb::Wait | Verb::Undo => drop(row.doing.insert(event.step, text.clone())),
            Verb::Done | Verb::Fail => drop(row.doing.remove(&event.step)),
        }
        row.done += u64::from(event.verb == Verb::Done);
        row.failed |= event.verb == Verb::Fail;
        let lasting = match event.verb {
            Verb::Fail => style("failed").red(),
            Verb::Undo => style("undoing").yellow(),
            _ => return,
        };
        self.screen.println(format!("{name} {}: {text}", lasting.for_stderr())).ok();
    }

    fn tick(&mut self) {
        let crowded = self.rows.len() > self.height;
        let mut shown = self.rows.values().filter(|row| row.bar.is_some()).count();
        for (host, row) in &mut self.rows {
            // With more hosts than lines, only those at work have one.
            let is_wanted = !crowded || !row.doing.is_empty();
            if let Some(bar) = row.bar.take_if(|_| !is_wanted) {
                self.screen.remove(&bar);
                shown -= 1;
            }
            if is_wanted && row.bar.is_none() && shown < self.height {
                let bar = ProgressBar::new(row.total.max(1))
                    .with_style(self.style.clone())
                    .with_prefix(label(host).to_owned());
                row.bar = Some(self.screen.add(bar));
                shown += 1;
            }
            let Some(bar) = &row.bar else { continue };
            let idle = match (row.failed, row.done >= row.total) {
                (true, _) => "failed",
                (false, true) => "done",
                (false, false) => "waiting for other hosts",
            };
            bar.set_position(row.done);
            bar.set_message(row.doing.values().next().map_or(idle, String::as_str).to_owned());
            bar.tick();
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        for bar in self.rows.values().filter_map(|row| row.bar.as_ref()) {
            bar.finish_and_clear();
        }
    }
}
