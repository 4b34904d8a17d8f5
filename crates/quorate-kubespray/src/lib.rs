//! Internal to Quorate: this crate offers no library interface.
