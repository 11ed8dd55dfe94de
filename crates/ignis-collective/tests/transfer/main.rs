//! One-sided transfers.

use std::time::Duration;

use ignis::memory::SharedMemory;
use ignis::transfer::{Access, Piece};
use ignis::{Communicator, ErrorKind, Transport};

#[test]
fn bytes_go_both_ways_on_each_transport() -> ignis::Result<()> {
    for transport in [Transport::Auto, Transport::Tcp, Transport::Rdma] {
        let builder = Communicator::builder().interface("127.0.0.1").transport(transport);
        let (owner, user) = (builder.agent("owner")?, builder.agent("user")?);
        let size = 5 << 20;
        let pattern: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        let (theirs, mine) = (
            owner.register(pattern.clone(), Access::ReadWrite)?,
            user.register(vec![0u8; size], Access::Local)?,
        );
        let shared = user.register(SharedMemory::<u8>::new(size)?, Access::Local)?;
        let remote = user.open(&theirs.ticket())?;
        let path = user.read(&mine, &remote, None, Some(b"read"))?.wait()?;
        assert!(*mine.view(..)? == pattern && path == remote.path());
        assert_eq!(owner.next_notification(Duration::from_secs(60))?.data, b"read");
        println!("{path} {}", user.write(&shared, &remote, None, Some(b"zero"))?.wait()?);
        assert!(*theirs.view(..)? == vec![0; size]);
        let pieces: Vec<_> =
            (0..size / 1024).rev().map(|index| Piece::new(index * 1024, index * 1024, 1024)).collect();
        println!("{}", user.write(&mine, &remote, Some(&pieces), None)?.wait()?);
        let taken = theirs.take_back(..)?;
        assert!(*taken == pattern);
        assert_eq!(user.read(&mine, &remote, None, None)?.wait().unwrap_err().kind(), ErrorKind::InUse);
        drop(taken);
        println!("{}", user.write(&mine, &remote, None, None)?.wait()?);
        assert!(theirs.revoke()? == pattern);
        assert_eq!(user.read(&mine, &remote, None, None)?.wait().unwrap_err().kind(), ErrorKind::Revoked);
    }
    Ok(())
}
