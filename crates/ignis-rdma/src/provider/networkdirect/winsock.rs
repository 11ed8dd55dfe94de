//! Reading and changing the Winsock catalog.

use std::ffi::OsString;
use std::io;
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::ptr::null;
use std::sync::Once;

use ignis_nd_sys::IGNIS_PROVIDER_ID;
use windows_sys::Win32::Networking::WinSock::{
    WSADATA, WSAENOBUFS, WSAPROTOCOL_INFOW, WSAStartup, WSCDeinstallProvider, WSCEnumProtocols,
    WSCGetProviderPath, WSCInstallProvider,
};
use windows_sys::Win32::System::Environment::ExpandEnvironmentStringsW;
use windows_sys::core::GUID;

use super::admin::Installed;
use super::catalog::{FAMILIES, Protocol};
use crate::{Error, ErrorKind, Result};

const NAME: &str = "Ignis software NetworkDirect provider";
const OUR_ID: GUID = GUID::from_u128(IGNIS_PROVIDER_ID);
/// The longest path, with its final null, that the catalog stores and Microsoft's loader reads.
const MAX_PATH: usize = 260;

/// The catalog's calls, which tests replace: the real ones change the machine.
pub struct Winsock {
    list: unsafe extern "system" fn(*const i32, *mut WSAPROTOCOL_INFOW, *mut u32, *mut i32) -> i32,
    path: unsafe extern "system" fn(*const GUID, *mut u16, *mut i32, *mut i32) -> i32,
    add: unsafe extern "system" fn(*const GUID, *const u16, *const WSAPROTOCOL_INFOW, u32, *mut i32) -> i32,
    remove: unsafe extern "system" fn(*const GUID, *mut i32) -> i32,
}

pub const WINSOCK: Winsock = Winsock {
    list: WSCEnumProtocols,
    path: WSCGetProviderPath,
    add: WSCInstallProvider,
    remove: WSCDeinstallProvider,
};

/// The catalog needs Winsock started, and so may a provider.
pub fn start() {
    static STARTED: Once = Once::new();
    // SAFETY: the pointer is to a live temporary. After a failure, later calls say so.
    STARTED.call_once(|| _ = unsafe { WSAStartup(0x0202, &mut WSADATA::default()) });
}

impl Winsock {
    pub fn installed(&self) -> Result<Vec<Installed>> {
        let mut found = Vec::<Installed>::new();
        for entry in self.entries()? {
            let protocol = Protocol {
                service_flags: entry.dwServiceFlags1,
                provider_flags: entry.dwProviderFlags,
                version: entry.iVersion,
                family: entry.iAddressFamily,
                socket_type: entry.iSocketType,
                protocol: entry.iProtocol,
                protocol_max_offset: entry.iProtocolMaxOffset,
            };
            let Some(version) = protocol.spi_version() else { continue };
            let GUID { data1, data2, data3, data4 } = entry.ProviderId;
            let id = windows_core::GUID { data1, data2, data3, data4 }.to_u128();
            // A provider has an entry for each address family.
            if !found.iter().any(|it| (it.id, it.version) == (id, version)) {
                let name = text(&entry.szProtocol).to_string_lossy().into_owned();
                found.push(Installed { id, name, version, path: self.path_of(&entry.ProviderId) });
            }
        }
        Ok(found)
    }

    fn entries(&self) -> Result<Vec<WSAPROTOCOL_INFOW>> {
        start();
        let mut entries = vec![WSAPROTOCOL_INFOW::default()];
        loop {
            let (mut size, mut code) = (size_of_val(&*entries) as u32, 0);
            // SAFETY: the buffer has the stated size.
            let count = unsafe { (self.list)(null(), entries.as_mut_ptr(), &mut size, &mut code) };
            let needed = (size as usize).div_ceil(size_of::<WSAPROTOCOL_INFOW>());
            if let Ok(count) = usize::try_from(count) {
                entries.truncate(count);
                return Ok(entries);
            } else if code != WSAENOBUFS || needed <= entries.len() {
                return Err(
                    Error::os(io::Error::from_raw_os_error(code)).context("cannot read the Winsock catalog")
                );
            }
            entries.resize(needed, WSAPROTOCOL_INFOW::default());
        }
    }

    fn path_of(&self, id: &GUID) -> Option<PathBuf> {
        let (mut stored, mut expanded) = ([0; MAX_PATH + 1], vec![0; 1 << 15]);
        // SAFETY: each buffer has the stated length, and `stored` keeps a null at its end.
        let found = unsafe {
            (self.path)(id, stored.as_mut_ptr(), &mut (MAX_PATH as i32), &mut 0) == 0
                && ExpandEnvironmentStringsW(stored.as_ptr(), expanded.as_mut_ptr(), expanded.len() as u32)
                    > 1
        };
        found.then(|| text(&expanded).into())
    }

    fn has_ours(&self) -> Result<bool> {
        Ok(self.installed()?.iter().any(|it| it.id == IGNIS_PROVIDER_ID))
    }

    pub fn install(&self, dll: &Path) -> Result<()> {
        let path: Vec<u16> = dll.as_os_str().encode_wide().chain([0]).collect();
        if path.len() > MAX_PATH || path.contains(&b'%'.into()) {
            return Err(Error::invalid(format!(
                "the catalog takes no path with a % or of {MAX_PATH} characters or more; move {}",
                dll.display()
            )));
        }
        self.uninstall()?;
        let (entries, mut code) = (FAMILIES.map(our_entry), 0);
        // SAFETY: the path ends in a null, and the count is the array's.
        if unsafe { (self.add)(&OUR_ID, path.as_ptr(), entries.as_ptr(), entries.len() as u32, &mut code) }
            != 0
        {
            return Err(refused(code));
        }
        if self.has_ours()? {
            return Ok(());
        }
        let message = format!(
            "the Winsock catalog did not keep the entry, as under Wine; set IGNIS_ND_PROVIDER to {} instead",
            dll.display()
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub fn uninstall(&self) -> Result<bool> {
        let (present, mut code) = (self.has_ours()?, 0);
        // SAFETY: both pointers are to live values.
        if present && unsafe { (self.remove)(&OUR_ID, &mut code) } != 0 {
            Err(refused(code))
        } else {
            Ok(present)
        }
    }
}

/// Explains a failed change. Windows has several codes for missing rights, so the hint is always given.
fn refused(code: i32) -> Error {
    Error::os(io::Error::from_raw_os_error(code)).context(
        "cannot change the Winsock catalog, which takes an administrator (IGNIS_ND_PROVIDER does not)",
    )
}

fn our_entry(family: i32) -> WSAPROTOCOL_INFOW {
    let protocol = Protocol::version_2(family);
    let address_size = if family == FAMILIES[0] { 16 } else { 28 };
    let mut entry = WSAPROTOCOL_INFOW {
        dwServiceFlags1: protocol.service_flags,
        dwProviderFlags: protocol.provider_flags,
        ProviderId: OUR_ID,
        iVersion: protocol.version,
        iAddressFamily: protocol.family,
        iMaxSockAddr: address_size,
        iMinSockAddr: address_size,
        iSocketType: protocol.socket_type,
        iProtocol: protocol.protocol,
        iProtocolMaxOffset: protocol.protocol_max_offset,
        ..Default::default()
    };
    // A chain length of 1 marks a base provider, not a layered one.
    entry.ProtocolChain.ChainLen = 1;
    entry.szProtocol[..NAME.len()].copy_from_slice(&Vec::from_iter(NAME.encode_utf16()));
    entry
}

fn text(units: &[u16]) -> OsString {
    OsString::from_wide(units.split(|&unit| unit == 0).next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    thread_local!(static CATALOG: RefCell<Vec<(WSAPROTOCOL_INFOW, Vec<u16>)>> = RefCell::default());

    const FAKE: Winsock = Winsock { list, path, add, remove };

    unsafe extern "system" fn list(
        _: *const i32,
        out: *mut WSAPROTOCOL_INFOW,
        size: *mut u32,
        code: *mut i32,
    ) -> i32 {
        let all: Vec<_> = CATALOG.with_borrow(|all| all.iter().map(|(entry, _)| *entry).collect());
        // SAFETY: `entries` passes valid pointers, and `*size` writable bytes at `out`.
        unsafe {
            if size.replace(size_of_val(&*all) as u32) < *size {
                *code = WSAENOBUFS;
                return -1;
            }
            out.copy_from(all.as_ptr(), all.len());
        }
        all.len() as i32
    }

    unsafe extern "system" fn path(id: *const GUID, out: *mut u16, _: *mut i32, _: *mut i32) -> i32 {
        // SAFETY: `path_of` passes a valid id, and room for `MAX_PATH` units at `out`.
        CATALOG.with_borrow(|all| unsafe {
            let (_, path) = all.iter().find(|(entry, _)| entry.ProviderId.data1 == (*id).data1).unwrap();
            out.copy_from(path.as_ptr(), path.len());
        });
        0
    }

    unsafe extern "system" fn add(
        _: *const GUID,
        path: *const u16,
        new: *const WSAPROTOCOL_INFOW,
        count: u32,
        _: *mut i32,
    ) -> i32 {
        // SAFETY: `install` passes a path that ends in a null, and `count` entries.
        CATALOG.with_borrow_mut(|all| unsafe {
            let path: Vec<_> = (0..).map(|at| *path.add(at)).take_while(|&unit| unit != 0).collect();
            all.extend((0..count as usize).map(|at| (*new.add(at), path.clone())));
        });
        0
    }

    unsafe extern "system" fn remove(id: *const GUID, _: *mut i32) -> i32 {
        // SAFETY: `uninstall` passes a valid id.
        CATALOG
            .with_borrow_mut(|all| all.retain(|(entry, _)| entry.ProviderId.data1 != unsafe { *id }.data1));
        0
    }

    unsafe extern "system" fn deny(_: *const GUID, code: *mut i32) -> i32 {
        // SAFETY: `uninstall` passes a writable `code`.
        unsafe { *code = 10013 };
        -1
    }

    #[test]
    fn installing_replaces_our_entry_and_leaves_the_others() {
        let card = WSAPROTOCOL_INFOW { ProviderId: GUID::from_u128(5 << 96), ..our_entry(2) };
        let tcp = WSAPROTOCOL_INFOW { iVersion: 2, iSocketType: 1, iProtocol: 6, ..Default::default() };
        CATALOG.set(vec![(tcp, vec![]), (card, r"%SystemRoot%\card.dll".encode_utf16().collect())]);
        let card = (5 << 96, Some(Path::new(&std::env::var_os("SystemRoot").unwrap()).join("card.dll")));
        let listed = || FAKE.installed().unwrap().into_iter().map(|it| (it.id, it.path)).collect::<Vec<_>>();

        for dll in [r"C:\old.dll", r"C:\new one\é.dll"] {
            FAKE.install(dll.as_ref()).unwrap();
            assert_eq!(listed(), [card.clone(), (IGNIS_PROVIDER_ID, Some(dll.into()))]);
        }
        for dll in [r"C:\100%\a.dll", &"a".repeat(MAX_PATH)] {
            assert_eq!(FAKE.install(dll.as_ref()).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert!(
            Winsock { remove: deny, ..FAKE }.uninstall().unwrap_err().to_string().contains("administrator")
        );
        assert_eq!([FAKE.uninstall().unwrap(), FAKE.uninstall().unwrap()], [true, false]);
        assert_eq!(listed(), [card]);
    }

    #[test]
    fn the_real_catalog_lists_tcp() {
        assert!(WINSOCK.entries().unwrap().iter().any(|entry| entry.iProtocol == 6));
    }
}
