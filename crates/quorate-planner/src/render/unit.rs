//! What the systemd units share.

use quorate_model::base::File;
use quorate_model::cluster::Platform;

use super::file;

/// Containers inherit this. With no limit at all, programs that walk every descriptor take minutes to start.
const OPEN_FILES: u64 = 1_048_576;

pub(super) fn unit_file(name: &str, text: &str) -> File {
    file(format!("/etc/systemd/system/{name}"), 0o644, text)
}

/// A service that is started at boot, and again whenever it ends. `order` and `service` are whole lines.
pub(super) fn lasting_service(name: &str, description: &str, order: &str, service: &str) -> File {
    let text = format!(
        "[Unit]\nDescription={description}\n{order}StartLimitIntervalSec=0\n\n\
         [Service]\n{service}Restart=always\nRestartSec=1\n\n\
         [Install]\nWantedBy=multi-user.target\n"
    );
    unit_file(name, &text)
}

/// Many open files and shelter from the OOM killer, as far as the host may grant them.
pub(super) fn limits(platform: &Platform) -> String {
    if platform.can_raise_limits {
        format!("LimitNOFILE={OPEN_FILES}\nOOMScoreAdjust=-999\n")
    } else {
        format!("LimitNOFILE={}\n", platform.open_files_limit.min(OPEN_FILES))
    }
}

/// One word of `ExecStart=`, where `$` would name a variable.
pub(super) fn argument(text: &str) -> String {
    word(text).replace('$', "$$")
}

/// One word of a setting, where `%` would start a specifier.
fn word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=,:[]".contains(c)) {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' => "%%".to_owned(),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
