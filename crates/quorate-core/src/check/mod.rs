//! Checks: what is wrong, found before anything is changed.

pub mod changes;
mod disks;
pub mod examined;
pub mod foreign;
pub mod half_installed;
pub mod hosts;
pub mod identity;
mod interfaces;
pub mod keys;
pub mod offline;
mod peers;
mod subject;
mod system;
pub mod upgrade;

#[cfg(test)]
mod tests;
