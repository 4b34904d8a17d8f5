//! Checks: what is wrong, found before anything is changed.

pub mod changes;
pub mod foreign;
pub mod hosts;
pub mod identity;
pub mod keys;
pub mod offline;

#[cfg(test)]
mod tests;
