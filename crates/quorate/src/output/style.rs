//! Colour and width. Text is made printable here, before it gets its colour.

use console::{Color, Term, measure_text_width};

use super::printable;

/// Tables keep within this where there is no terminal to ask.
const USUAL_WIDTH: usize = 80;
/// Longer lines are hard to read.
const WIDEST: usize = 120;

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// `None` in a file or a pipe, where a sentence stays on one line for `grep`.
    pub columns: Option<usize>,
    pub colour: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Doubtful,
    Bad,
    Strong,
}

impl Style {
    pub fn stdout() -> Self {
        Self::of(&Term::stdout(), console::colors_enabled())
    }

    pub fn stderr() -> Self {
        Self::of(&Term::stderr(), console::colors_enabled_stderr())
    }

    fn of(stream: &Term, colour: bool) -> Self {
        let columns = stream.is_term().then(|| usize::from(stream.size().1).clamp(40, WIDEST));
        Self { columns, colour }
    }

    pub fn width(self) -> usize {
        self.columns.unwrap_or(USUAL_WIDTH)
    }

    pub fn paint(self, text: &str, tone: Tone) -> String {
        let style = console::Style::new().force_styling(self.colour);
        let style = match tone {
            Tone::Plain => return printable(text),
            Tone::Good => style.fg(Color::Green),
            Tone::Doubtful => style.fg(Color::Yellow).bold(),
            Tone::Bad => style.fg(Color::Red).bold(),
            Tone::Strong => style.bold(),
        };
        style.apply_to(printable(text)).to_string()
    }

    /// `head` and `text`, wrapped with `hanging` before the later lines. A command in backticks stays whole.
    pub fn wrapped(self, head: &str, text: &str, hanging: &str) -> String {
        let (text, Some(columns)) = (printable(text), self.columns) else {
            return format!("{head}{}\n", printable(text));
        };
        let (mut all, mut used, mut is_fresh) = (head.to_owned(), measure_text_width(head), true);
        for word in words(&text, columns.saturating_sub(hanging.len())) {
            let width = measure_text_width(word);
            if used + usize::from(!is_fresh) + width > columns && used > hanging.len() {
                all = format!("{}\n{hanging}", all.trim_end_matches(' '));
                (used, is_fresh) = (hanging.len(), true);
            }
            let space = if std::mem::take(&mut is_fresh) { "" } else { " " };
            all = all + space + word;
            used += space.len() + width;
        }
        all + "\n"
    }

    pub fn line(self, text: &str) -> String {
        self.wrapped("", text, "  ")
    }

    /// Columns in `spare` are left out, in that order, while the table is too wide; then the first is shortened.
    pub fn table(self, header: &[&str], rows: &[Vec<(String, Tone)>], spare: &[usize]) -> String {
        let header: Vec<(String, Tone)> = header.iter().map(|title| ((*title).to_owned(), Tone::Strong)).collect();
        let all = || [&header].into_iter().chain(rows);
        let widest = |column: usize| all().map(|row| measure_text_width(&row[column].0)).max().unwrap_or(0);
        let mut columns: Vec<(usize, usize)> = (0..header.len()).map(|column| (column, widest(column))).collect();
        let excess = |columns: &[(usize, usize)]| {
            columns.iter().map(|(_, width)| width + 2).sum::<usize>().saturating_sub(self.width() + 2)
        };
        for dropped in spare {
            if excess(&columns) > 0 {
                columns.retain(|(column, _)| column != dropped);
            }
        }
        let over = excess(&columns);
        columns.iter_mut().take(1).for_each(|(_, width)| *width = width.saturating_sub(over).max(8.min(*width)));
        let line = |row: &Vec<(String, Tone)>| {
            let cell = |&(column, width): &(usize, usize)| {
                let text = shortened(&row[column].0, width);
                self.paint(&text, row[column].1) + &" ".repeat((width + 2).saturating_sub(measure_text_width(&text)))
            };
            format!("{}\n", columns.iter().map(cell).collect::<String>().trim_end())
        };
        all().map(line).collect()
    }
}

/// Cuts the middle out, since names differ at their ends.
pub fn shortened(text: &str, width: usize) -> String {
    let letters: Vec<char> = text.chars().collect();
    if letters.len() <= width {
        return text.to_owned();
    }
    let front = width.saturating_sub(1) / 2;
    let back = letters.len() - width.saturating_sub(front + 1);
    letters[..front].iter().chain(&['~']).chain(&letters[back..]).collect()
}

fn words(text: &str, longest: usize) -> Vec<&str> {
    let mut is_quoted = false;
    let pieces = text.split(|letter| {
        is_quoted ^= letter == '`';
        letter == ' ' && !is_quoted
    });
    pieces.flat_map(|piece| if piece.len() > longest { piece.split(' ').collect() } else { vec![piece] }).collect()
}
