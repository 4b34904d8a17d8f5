//! A file as it is, and as it is to be.

use quorate_model::base::File;
use quorate_model::observed::redact::hide_secrets;
use similar::TextDiff;

#[derive(Clone, Debug, PartialEq)]
pub struct FileChange {
    pub before: Option<File>,
    pub after: File,
}

impl FileChange {
    pub fn diff(&self) -> String {
        if self.after.is_private() {
            return "(its text is not shown)\n".to_owned();
        }
        let (before, after) = (self.before.as_ref().map(hide_secrets).unwrap_or_default(), hide_secrets(&self.after));
        TextDiff::from_lines(&before, &after).unified_diff().context_radius(2).missing_newline_hint(false).to_string()
    }
}
