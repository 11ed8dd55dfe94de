//! The folder that holds one user's socket files. It exists only while it has some.
//!
//! A process that is killed leaves its files behind. Such a file is *stale*, and any process may remove it. Removing
//! a stale file or the folder, and making a file, are done under a lock on the folder, so that no process removes
//! what another has just made.

#![forbid(unsafe_code)]

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Type};

use crate::{descriptors, fork};

/// The lock is held for microseconds, unless its holder has been stopped.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Folder(pub PathBuf);

/// The folder, which has been checked, and locked unless that took too long.
pub struct Guard {
    file: File,
    is_locked: bool,
    /// A child's copy of the descriptor would keep the lock if this process died.
    _postponed: fork::Postponed,
}

impl Folder {
    /// It is not in `$TMPDIR`, which may differ between ranks, and which on macOS takes half of a socket's 104 bytes.
    pub fn of_user() -> Self {
        Self(format!("/tmp/ignis-{}", geteuid().as_raw()).into())
    }

    /// Makes the folder if it is missing, and locks it.
    pub fn make(&self) -> io::Result<Guard> {
        loop {
            match DirBuilder::new().mode(0o700).create(&self.0) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(io::Error::new(
                        error.kind(),
                        format!("cannot make {}: {error}", self.0.display()),
                    ));
                }
                _ => {}
            }
            if let Some(guard) = self.lock()? {
                return Ok(guard);
            }
        }
    }

    /// `None` if the folder is missing, or was removed during the wait.
    fn lock(&self) -> io::Result<Option<Guard>> {
        let _postponed = fork::Postponed::new();
        let open =
            || File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&self.0);
        let file = match descriptors::open(open) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) if crate::limits::is_exhaustion(&error) => return Err(error),
            opened => opened.map_err(|_| self.not_private())?,
        };
        let opened = file.metadata()?;
        if opened.uid() != geteuid().as_raw() || opened.mode() & 0o077 != 0 {
            return Err(self.not_private());
        }
        let begun = Instant::now();
        let is_locked = loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if begun.elapsed() < LONGEST_WAIT => {
                    std::thread::sleep(Duration::from_micros(200));
                }
                outcome => break outcome.is_ok(),
            }
        };
        let guard = Guard { file, is_locked, _postponed };
        Ok(fs::symlink_metadata(&self.0).is_ok_and(|now| now.ino() == opened.ino()).then_some(guard))
    }

    fn not_private(&self) -> io::Error {
        let text = format!("{} is not a folder that only this user can use; remove it", self.0.display());
        io::Error::new(ErrorKind::PermissionDenied, text)
    }

    /// The files, stale or not.
    pub fn files(&self) -> io::Result<Vec<PathBuf>> {
        match descriptors::open_inside(|| fs::read_dir(&self.0)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => Ok(entries?.flatten().map(|entry| entry.path()).collect()),
        }
    }

    /// Removes the stale files, and the folder if that leaves it empty. What fails is left for the next sweep.
    pub fn sweep(&self) {
        // The long part is done without the lock.
        let (stale, held): (Vec<_>, Vec<_>) =
            self.files().unwrap_or_default().into_iter().partition(|file| is_held(file) == Some(false));
        if (held.is_empty() || !stale.is_empty())
            && let Ok(Some(guard)) = self.lock()
            && guard.is_locked
        {
            stale.iter().for_each(|file| guard.remove_if_stale(file));
            let _ = fs::remove_dir(&self.0);
        }
    }
}

impl Guard {
    pub fn remove_if_stale(&self, file: &Path) {
        if self.is_locked && is_held(file) == Some(false) {
            let _ = fs::remove_file(file);
        }
    }
}

impl Drop for Guard {
    /// A program that is being started has a copy of the descriptor for a moment, so closing is not enough.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

/// Whether a socket is bound to the file, or `None` if that cannot be told.
///
/// It asks with a datagram socket, which a stream socket turns down for its type. So the listener sees nothing, and
/// the answer is the same when its backlog is full.
pub fn is_held(file: &Path) -> Option<bool> {
    let probe = descriptors::open(|| socket2::Socket::new(Domain::UNIX, Type::DGRAM, None)).ok()?;
    match probe.connect(&SockAddr::unix(file).ok()?).err()?.raw_os_error()? {
        libc::EPROTOTYPE => Some(true),
        libc::ECONNREFUSED | libc::ENOENT => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::UnixListener;

    use super::*;

    fn folder(name: &str) -> Folder {
        Folder(format!("/tmp/ignis-test-{name}-{}", std::process::id()).into())
    }

    #[test]
    fn a_sweep_leaves_only_what_is_held_and_does_not_disturb_it() {
        let folder = folder("sweep");
        drop(folder.make().unwrap());
        let [held, stale] = ["held", "stale"].map(|name| UnixListener::bind(folder.0.join(name)).unwrap());
        drop(stale);
        folder.sweep();
        assert_eq!(folder.files().unwrap(), [folder.0.join("held")]);
        held.set_nonblocking(true).unwrap();
        assert_eq!(held.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        drop(held);
        folder.sweep();
        assert!(!folder.0.exists());
    }

    #[test]
    fn a_folder_that_others_could_use_is_refused() {
        let (real, link) = (folder("real"), folder("link"));
        drop(real.make().unwrap());
        std::os::unix::fs::symlink(&real.0, &link.0).unwrap();
        let through_link = link.make().err();
        fs::set_permissions(&real.0, fs::Permissions::from_mode(0o777)).unwrap();
        let when_open = real.make().err();
        fs::remove_file(&link.0).and_then(|()| fs::remove_dir(&real.0)).unwrap();
        for refusal in [through_link, when_open] {
            assert!(refusal.unwrap().to_string().contains("only this user can use; remove it"));
        }
    }

    #[test]
    fn a_lock_that_is_never_released_delays_others_and_keeps_them_from_removing() {
        let folder = folder("stuck");
        let (stuck, stale) = (folder.make().unwrap(), folder.0.join("stale"));
        drop(UnixListener::bind(&stale).unwrap());
        folder.make().unwrap().remove_if_stale(&stale);
        assert!(stale.exists());
        drop(stuck);
        folder.sweep();
        assert!(!folder.0.exists());
    }
}
