//! What differs between Linux and Windows. Internal to Ignis: not for direct use.

pub mod locked;
