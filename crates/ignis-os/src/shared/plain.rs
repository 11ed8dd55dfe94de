//! Windows and macOS keep a segment's pages until its last view goes, so owners need not be counted.

use std::io;

use crate::Handle;
use crate::segment::Mapping;

#[derive(Debug)]
pub struct Owners;

pub fn map(segment: &Handle, len: usize) -> io::Result<(Mapping, Owners)> {
    Ok((Mapping::writable(segment, len)?, Owners))
}

pub fn release(_segment: Handle, _len: usize, _owners: &Owners) {}
