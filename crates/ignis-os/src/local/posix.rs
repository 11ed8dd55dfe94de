use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use socket2::{Domain, SockAddr};

use super::folder::{Folder, is_held};
pub use super::unix::*;
use super::{Cookie, Listener};
use crate::exit;
use crate::fork::ForkSafe;
use crate::socket::Socket;

/// macOS gives a local socket 8 KiB, which a few dozen messages with descriptors fill.
const BUFFER_BYTES: usize = 256 << 10;

/// The files that are still to be removed, each with the id of its process. A forked child leaves its parent's alone.
static FILES: ForkSafe<Mutex<BTreeSet<(u32, PathBuf)>>> = ForkSafe::new(Mutex::new(BTreeSet::new()));

/// Removes a listener's file.
#[derive(Debug)]
pub struct Name(u32, PathBuf);

impl Drop for Name {
    fn drop(&mut self) {
        let id = std::process::id();
        let mut files = exit::lock(&FILES);
        if self.0 == id && files.remove(&(id, self.1.clone())) {
            let _ = std::fs::remove_file(&self.1);
            let was_last = files.iter().all(|file| file.0 != id);
            drop(files);
            if was_last {
                remove_stale_names();
            }
        }
    }
}

/// Removes what killed processes have left.
pub fn remove_stale_names() {
    Folder::of_user().sweep();
}

/// Has an exit remove the files of listeners that were never dropped.
pub fn release_names_at_exit() {
    extern "C" fn release() {
        let Some(mut files) = exit::lock_at_exit(&FILES) else { return };
        let own = std::mem::take(&mut *files).into_iter().filter(|file| file.0 == std::process::id());
        let removed = own.filter(|file| std::fs::remove_file(&file.1).is_ok()).count();
        drop(files);
        if removed > 0 {
            remove_stale_names();
        }
    }
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, SeqCst) {
        // SAFETY: the handler is a plain function of this library, which stays loaded.
        unsafe { libc::atexit(release) };
    }
}

/// An accepted socket takes its listener's sizes.
fn open() -> io::Result<Socket> {
    let socket = Socket::open(Domain::UNIX)?;
    // Smaller buffers only make senders wait more often.
    let _ = socket.inner.set_send_buffer_size(BUFFER_BYTES);
    let _ = socket.inner.set_recv_buffer_size(BUFFER_BYTES);
    Ok(socket)
}

pub fn bind(name: &str) -> io::Result<Listener> {
    release_names_at_exit();
    let (folder, id) = (Folder::of_user(), std::process::id());
    let file = folder.0.join(name);
    let (address, socket) = (SockAddr::unix(&file)?, open()?);
    let guard = folder.make()?;
    guard.remove_if_stale(&file);
    let socket = socket.listen_at(&address)?;
    drop(guard);
    exit::lock(&FILES).insert((id, file.clone()));
    Ok(Listener { _name: Name(id, file), socket, cookie: Cookie::default() })
}

pub fn connect(name: &str) -> io::Result<(Socket, Cookie)> {
    let (file, socket) = (Folder::of_user().0.join(name), open()?);
    let connected = socket.inner.connect(&SockAddr::unix(&file)?).map_err(|error| match error.kind() {
        ErrorKind::NotFound => ErrorKind::ConnectionRefused.into(),
        // macOS also refuses when the backlog is full, which must not pass for the listener's death.
        ErrorKind::ConnectionRefused if is_held(&file) != Some(false) => ErrorKind::WouldBlock.into(),
        _ => error,
    });
    connected.map(|()| (socket, Cookie::default()))
}

pub fn numbered_names(prefix: &str) -> io::Result<Vec<u32>> {
    remove_stale_names();
    let number = |file: &PathBuf| file.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok();
    let mut numbers: Vec<u32> = Folder::of_user().files()?.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}
