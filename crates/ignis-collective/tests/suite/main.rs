//! The collectives' suite. It runs on shared memory, TCP and `soft` RDMA, or on `IGNIS_TRANSPORT` if that is set.

mod algorithms;
mod arguments;
mod collectives;
mod compression;
mod error_bound;
mod examples;
mod fast_path;
mod located;
mod matching;
mod messages;
mod mismatches;
mod nonblocking;
mod own_operators;
mod plain_data;
mod reshaping;
mod scopes;
mod sharing;
mod support;
mod user_code;
mod withdrawing;
