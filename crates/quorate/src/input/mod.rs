//! What the operator gives: options, the cluster file or inventory, and the files that it names.

pub mod addon_files;
pub mod inventory;
pub mod options;
pub mod source;
pub mod spec_file;
pub mod supplied;
