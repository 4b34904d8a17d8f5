//! A backup as bytes, and as a file.

pub mod archive;
pub mod file;
#[cfg(test)]
mod tests;
