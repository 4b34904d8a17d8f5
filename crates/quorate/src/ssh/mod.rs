//! Reaching hosts: the system's OpenSSH, sudo, and the helper that runs at the far end.

mod bootstrap;
mod connector;
mod failure;
mod helper_program;
mod login;
mod note;
mod packing;
mod process;
mod relay;
mod session;
mod sudo;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
mod tree;

pub use connector::Connector;
pub use helper_program::HelperProgram;
pub use relay::Relay;
pub use session::{CallError, Session};

/// Keeps a statically linked glibc from loading the machine's NSS modules, which belong to another glibc and can
/// crash it. Call it before any thread starts.
pub fn use_builtin_resolvers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
            // SAFETY: both arguments are static C strings, which glibc only reads.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
