use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

const AF_INET: [u8; 2] = 2u16.to_le_bytes();
const AF_INET6: [u8; 2] = 23u16.to_le_bytes();
const V4_LEN: usize = 16;
const V6_LEN: usize = 28;

/// Windows' `sockaddr_in` or `sockaddr_in6`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub struct Sockaddr([u8; V6_LEN]);

impl Sockaddr {
    /// The bytes that the address's family uses.
    pub fn bytes(&self) -> &[u8] {
        &self.0[..if self.0[..2] == AF_INET { V4_LEN } else { V6_LEN }]
    }

    /// The length of [`bytes`](Self::bytes).
    pub fn size(&self) -> u32 {
        self.bytes().len() as u32
    }

    /// Converts the address, or gives `None` if it is neither IPv4 nor IPv6.
    pub fn get(&self) -> Option<SocketAddr> {
        let port = u16::from_be_bytes(self.field(2));
        match self.field(0) {
            AF_INET => Some((self.field::<4>(4), port).into()),
            AF_INET6 => {
                let (ip, scope) = (Ipv6Addr::from(self.field::<16>(8)), u32::from_le_bytes(self.field(24)));
                Some(SocketAddrV6::new(ip, port, 0, scope).into())
            }
            _ => None,
        }
    }

    /// Reads the other side's address. `None` if it is null, too short or of another family.
    ///
    /// # Safety
    /// `start` is null or has `size` readable bytes.
    pub unsafe fn read(start: *const Self, size: u32) -> Option<SocketAddr> {
        let mut copy = Self::default();
        if start.is_null() {
            return None;
        }
        // SAFETY: `start` has `size` readable bytes, and no more is copied than `copy` holds.
        unsafe { copy.0.as_mut_ptr().copy_from(start.cast(), V6_LEN.min(size as usize)) };
        copy.get().filter(|_| size >= copy.size())
    }

    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }
}

impl From<SocketAddr> for Sockaddr {
    fn from(address: SocketAddr) -> Self {
        let mut bytes = [0; V6_LEN];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(2, &address.port().to_be_bytes());
        match address {
            SocketAddr::V4(address) => {
                put(0, &AF_INET);
                put(4, &address.ip().octets());
            }
            SocketAddr::V6(address) => {
                put(0, &AF_INET6);
                put(8, &address.ip().octets());
                put(24, &address.scope_id().to_le_bytes());
            }
        }
        Self(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_have_winsocks_layout_and_short_ones_are_refused() {
        let v6 = [&[23, 0, 1, 2, 0, 0, 0, 0, 0xfe, 0x80][..], &[0; 13], &[9, 7, 0, 0, 0]].concat();
        let v4 = [[2, 0, 1, 2, 127, 0, 0, 1], [0; 8]].concat();
        for (text, bytes) in [("127.0.0.1:258", v4), ("[fe80::9%7]:258", v6)] {
            let address: SocketAddr = text.parse().unwrap();
            let raw = Sockaddr::from(address);
            assert_eq!(raw.bytes(), bytes);
            // SAFETY: `raw` is at least that long.
            let read = |size| unsafe { Sockaddr::read(&raw, size) };
            assert_eq!((read(raw.size()), read(raw.size() - 1)), (Some(address), None));
        }
        assert_eq!(Sockaddr::default().get(), None);
    }
}
