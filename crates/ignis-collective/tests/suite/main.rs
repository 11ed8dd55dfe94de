//! The collectives' suite. It runs on shared memory and TCP, or on `IGNIS_TRANSPORT` if that is set.

mod arguments;
mod collectives;
mod messages;
mod mismatches;
mod nonblocking;
mod reshaping;
mod support;
