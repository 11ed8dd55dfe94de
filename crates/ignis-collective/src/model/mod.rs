//! Plain data that describes calls, and the ranks that make them.

pub mod call;
pub mod compression;
pub mod element;
pub mod message;
pub mod rank_tree;
pub mod recorder;
pub mod request;
pub mod signature;
pub mod topology;
