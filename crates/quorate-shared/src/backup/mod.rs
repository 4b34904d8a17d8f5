//! A backup as bytes, and as a file.

pub mod archive;
pub mod file;
pub mod secrets;
#[cfg(test)]
mod tests;
