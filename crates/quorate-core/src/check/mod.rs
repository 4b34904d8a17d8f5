//! Checks: what is wrong, found before anything is changed.

pub mod offline;
