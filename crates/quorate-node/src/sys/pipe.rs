//! Pipes that carry uploads.

use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, fcntl};

/// The most that Linux grants by default.
const WIDE_BYTES: i32 = 1 << 20;

/// Lets both ends work for longer between switches. What is no pipe stays as it is.
pub fn widen(pipe: impl AsFd) {
    fcntl(pipe, FcntlArg::F_SETPIPE_SZ(WIDE_BYTES)).ok();
}
