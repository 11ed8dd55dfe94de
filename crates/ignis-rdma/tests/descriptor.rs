//! The one byte format of a remote region, and choosing a provider by name.

use ignis_rdma::{Adapter, ErrorKind, Provider, RemoteRegion};

#[test]
fn the_bytes_are_fixed() {
    let region = RemoteRegion::new(0x1112_1314_1516_1718, 0xa1a2_a3a4, 0x0100_0000_0002);
    let bytes = *b"\x01\0\0\0\xa1\xa2\xa3\xa4\x11\x12\x13\x14\x15\x16\x17\x18\0\0\x01\0\0\0\0\x02";
    assert_eq!(region.to_bytes(), bytes);
    assert_eq!(RemoteRegion::from_bytes(&[&bytes[..], &[0; 32]].concat()).unwrap(), region);
    assert!(RemoteRegion::from_bytes(&bytes[..23]).is_err() && RemoteRegion::from_bytes(&[2; 24]).is_err());
}

#[test]
fn a_slice_stays_inside() {
    let region = RemoteRegion::new(100, 7, 10);
    assert_eq!(region.slice(2..=4).unwrap(), RemoteRegion::new(102, 7, 3));
    assert!(
        region.slice(..11).is_err() && region.slice(11..).is_err() && region.slice(..=usize::MAX).is_err()
    );
}

#[test]
fn a_provider_is_read_as_typed_and_never_swapped_for_another() {
    assert_eq!(" NetworkDirect ".parse::<Provider>().unwrap(), Provider::NetworkDirect);
    assert!("roce".parse::<Provider>().unwrap_err().to_string().contains("verbs"));
    let absent = if cfg!(windows) { Provider::Verbs } else { Provider::NetworkDirect };
    let error = Adapter::builder().provider(absent).address([127, 0, 0, 1].into()).open().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(!absent.is_available() && error.to_string().contains("only on"), "{error}");
}
