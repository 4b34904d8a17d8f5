//! Names, versions, secrets, paths and findings.

pub mod catalogue;
mod code;
pub mod credential;
pub mod file;
pub mod finding;
pub mod image;
pub mod json;
pub mod layout;
pub mod log;
pub mod names;
pub mod program;
pub mod secret;
mod share;
pub mod span;
pub mod text;
pub mod version;
pub mod yaml;

pub use self::code::Code;
pub use self::credential::*;
pub use self::file::*;
pub use self::finding::*;
pub use self::image::*;
pub use self::layout::*;
pub use self::names::*;
pub use self::program::*;
pub use self::secret::*;
pub use self::span::Span;
pub use self::version::*;

/// For a field that is not written while it has its default.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
pub use self::share::Share;
