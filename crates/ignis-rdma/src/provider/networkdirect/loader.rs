//! Loading providers and finding their adapters.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use ignis_nd_sys::{
    self as nd, GetClassObject, IGNIS_PROVIDER_ID, IND2Adapter, IND2Provider, Object, SOCKET_ADDRESS,
    SOCKET_ADDRESS_LIST, Sockaddr,
};
use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
use windows_core::{GUID, IUnknown, Interface};

use super::device::NdDevice;
use super::status::check;
use super::winsock::{self, WINSOCK};
use super::{NetworkDirect, catalog};
use crate::provider::{Backend, Device};
use crate::{AdapterInfo, Capabilities, Error, ErrorKind, Provider, Result};

const SETTING: &str = "IGNIS_ND_PROVIDER";
const CLASS_FACTORY: GUID = GUID::from_u128(0x00000001_0000_0000_c000_000000000046);

struct Loaded {
    provider: IND2Provider,
    /// The DLL's name, which begins the names of its adapters.
    stem: String,
}

/// Has `call` make an object with the interface `I`.
pub fn create<I: Interface>(name: &str, call: impl FnOnce(&GUID, *mut Object) -> nd::Status) -> Result<I> {
    let mut object = null_mut();
    check(name, call(&I::IID, &mut object))?;
    if object.is_null() {
        return Err(Error::new(ErrorKind::Provider, format!("{name} succeeded, but gave no object")));
    }
    // SAFETY: every `call` is a provider's, which has handed over a reference of the asked type.
    Ok(unsafe { I::from_raw(object) })
}

/// # Safety
/// `entry` is a loaded library's `DllGetClassObject`.
pub unsafe fn provider_of(entry: GetClassObject, id: u128) -> Result<IND2Provider> {
    let id = GUID::from_u128(id);
    // SAFETY: `entry` is a `DllGetClassObject`, and the pointers are to live values.
    let ask = |iid: &GUID, out| unsafe { entry(&id, iid, out) };
    create("DllGetClassObject", ask).map_err(|error| {
        // Version 1 hands out a class factory instead.
        match create::<IUnknown>("", |_, out| ask(&CLASS_FACTORY, out)) {
            Ok(_) => catalog::only_version_1("it"),
            Err(_) => error,
        }
    })
}

impl Loaded {
    fn new(path: &Path, id: u128) -> Result<Self> {
        let unusable = |error: libloading::Error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::new(ErrorKind::Unavailable, format!("cannot load it as a NetworkDirect provider: {cause}"))
        };
        // The provider's own dependencies may lie in its folder.
        let flags = if path.is_absolute() { LOAD_WITH_ALTERED_SEARCH_PATH } else { 0 };
        winsock::start();
        // SAFETY: the catalog or the user named this library as a provider, so its initialisers are trusted.
        let provider =
            unsafe { Library::load_with_flags(path, flags) }.map_err(unusable).and_then(|library| {
                // SAFETY: COM fixes the export's type.
                let entry =
                    *unsafe { library.get::<GetClassObject>(b"DllGetClassObject") }.map_err(unusable)?;
                // The DLL stays loaded: objects that would not stop are leaked, and need their code.
                std::mem::forget(library);
                // SAFETY: `entry` is the `DllGetClassObject` of a library that stays loaded.
                unsafe { provider_of(entry, id) }
            });
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { provider: provider.map_err(|error| error.context(path.display()))?, stem })
    }

    /// Loads a DLL that the user has named, under its id in the catalog if it has one.
    fn named(dll: &Path) -> Result<Self> {
        // Windows would search its DLL path for a bare name.
        let path = std::path::absolute(dll).map_err(Error::os)?;
        let same = |other: &Path| other.as_os_str().eq_ignore_ascii_case(&path);
        let mut usable = WINSOCK.installed().and_then(catalog::usable).unwrap_or_default().into_iter();
        let entry = usable.find(|it| it.path.as_deref().is_some_and(same));
        Self::new(&path, entry.map_or(IGNIS_PROVIDER_ID, |it| it.id))
    }

    fn addresses(&self) -> Result<Vec<IpAddr>> {
        let (mut room, mut size) = (Vec::<u64>::new(), 0);
        let mut status = nd::Status::BUFFER_OVERFLOW;
        // The list may grow between two calls. Some providers say "too small" in their own way.
        for _ in 0..4 {
            room.resize((size as usize).div_ceil(8).max(64), 0);
            size = size_of_val(&*room) as u32;
            // SAFETY: the buffer has the stated size.
            status = unsafe { self.provider.QueryAddressList(room.as_mut_ptr().cast(), &mut size) };
            if status == nd::Status::SUCCESS || size as usize <= size_of_val(&*room) {
                break;
            }
        }
        check("QueryAddressList", status)?;
        let list = room.as_ptr().cast::<SOCKET_ADDRESS_LIST>();
        // SAFETY: the provider has filled in a list, whose entries point into `room`.
        let addresses = unsafe {
            let entries = (&raw const (*list).Address).cast::<SOCKET_ADDRESS>();
            let entries = std::slice::from_raw_parts(entries, (*list).iAddressCount.max(0) as usize);
            entries.iter().filter_map(|it| Sockaddr::read(it.lpSockaddr.cast(), it.iSockaddrLength as u32))
        };
        // A link-local address is of no use without its scope.
        let is_usable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let mut addresses: Vec<_> = addresses.map(|address| address.ip()).filter(is_usable).collect();
        let mut seen = std::collections::HashSet::new();
        addresses.retain(|&ip| seen.insert(ip));
        addresses.sort_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()));
        Ok(addresses)
    }

    fn resolve(&self, address: IpAddr) -> Option<u64> {
        let (address, mut id) = (Sockaddr::from(SocketAddr::new(address, 0)), 0);
        // SAFETY: the pointers are to live locals.
        let status = unsafe { self.provider.ResolveAddress(&address, address.size(), &mut id) };
        (status == nd::Status::SUCCESS).then_some(id)
    }

    fn open(&self, id: u64) -> Result<IND2Adapter> {
        // SAFETY: `create` passes valid pointers.
        create("OpenAdapter", |iid, out| unsafe { self.provider.OpenAdapter(iid, id, out) })
    }

    fn name(&self, id: u64) -> String {
        format!("{}-{id:x}", self.stem)
    }

    /// Lists the adapters with their addresses. `also` is an address to try even if it is not listed.
    fn adapters(&self, also: Option<IpAddr>) -> Result<Vec<AdapterInfo>> {
        let mut addresses = self.addresses()?;
        addresses.extend(also.filter(|also| !addresses.contains(also)));
        let mut adapters = Vec::<AdapterInfo>::new();
        for (address, id) in addresses.into_iter().filter_map(|it| Some((it, self.resolve(it)?))) {
            match adapters.iter_mut().find(|adapter| adapter.id == id) {
                Some(adapter) => adapter.addresses.push(address),
                None => adapters.push(describe(&query(&self.open(id)?)?, self.name(id), id, address)),
            }
        }
        Ok(adapters)
    }
}

fn query(adapter: &IND2Adapter) -> Result<nd::AdapterInfo> {
    // The documentation asks for version 1, but programs that run on cards pass version 2.
    let mut info = nd::AdapterInfo { info_version: nd::ND_VERSION_2, ..Default::default() };
    let mut size = size_of_val(&info) as u32;
    // SAFETY: `info` has the stated size.
    check("Query", unsafe { adapter.Query(&mut info, &mut size) }).map(|()| info)
}

fn describe(info: &nd::AdapterInfo, name: String, id: u64, address: IpAddr) -> AdapterInfo {
    let capabilities = Capabilities {
        vendor_id: info.vendor_id.into(),
        device_id: info.device_id.into(),
        // A size of zero means that the provider states no limit.
        max_registration_bytes: NonZero::new(info.max_registration_size)
            .map_or(isize::MAX as usize, usize::from),
        max_transfer_bytes: info.max_transfer_length as usize,
        max_sge: info.max_initiator_sge.min(info.max_receive_sge) as usize,
        max_read_sge: info.max_read_sge as usize,
        max_send_depth: info.max_initiator_queue_depth as usize,
        max_receive_depth: info.max_receive_queue_depth as usize,
        max_shared_receive_depth: info.max_shared_receive_queue_depth as usize,
        max_completion_depth: info.max_completion_queue_depth as usize,
        max_inline_bytes: info.max_inline_data_size as usize,
        max_inbound_reads: info.max_inbound_read_limit as usize,
        max_outbound_reads: info.max_outbound_read_limit as usize,
        max_connect_data: info.max_caller_data as usize,
        max_reply_data: info.max_callee_data as usize,
        write_with_immediate: false,
        atomics: false,
    };
    // A card has a vendor identifier, whatever its DLL is called.
    let (is_hardware, addresses) = (info.vendor_id != 0, vec![address]);
    AdapterInfo {
        provider: Provider::NetworkDirect,
        name,
        id,
        addresses,
        is_hardware,
        capabilities,
        port: Default::default(),
    }
}

/// The full path of `dll`, once it has been seen to work as a software provider.
pub fn check_is_software(dll: &Path) -> Result<PathBuf> {
    let adapters = Loaded::named(dll)?.adapters(None)?;
    if adapters.is_empty() || adapters.iter().any(|adapter| adapter.is_hardware) {
        return Err(Error::invalid(format!("{} is not ignis_nd_provider.dll", dll.display())));
    }
    std::path::absolute(dll).map_err(Error::os)
}

impl NetworkDirect {
    fn providers(&self) -> Result<Vec<Result<Loaded>>> {
        if let Some(dll) = &self.dll {
            return Ok(vec![Loaded::named(dll)]);
        }
        let setting = std::env::var_os(SETTING).unwrap_or_default();
        // `set` in cmd.exe keeps quotes and trailing spaces.
        let dll = setting.to_str().map_or(&*setting, |text| text.trim().trim_matches('"').as_ref());
        if !dll.is_empty() {
            return Ok(vec![Loaded::named(dll.as_ref()).map_err(|error| error.context(SETTING))]);
        }
        let load = |entry: super::admin::Installed| match entry.path {
            Some(path) => Loaded::new(&path, entry.id),
            None => Err(Error::new(
                ErrorKind::Unavailable,
                format!("the catalog has no DLL for {:?}", entry.name),
            )),
        };
        Ok(catalog::usable(WINSOCK.installed()?)?.into_iter().map(load).collect())
    }

    /// Lists every provider's adapters, cards first. One broken provider does not hide the others.
    fn list(&self, also: Option<IpAddr>) -> Result<Vec<AdapterInfo>> {
        let (mut adapters, mut failure) = (Vec::new(), None);
        for provider in self.providers()? {
            match provider.and_then(|provider| provider.adapters(also)) {
                Ok(found) => adapters.extend(found),
                Err(error) => {
                    tracing::debug!("skipping a NetworkDirect provider: {error}");
                    failure = failure.or(Some(error));
                }
            }
        }
        adapters.sort_by_key(|adapter| !adapter.is_hardware);
        if !adapters.is_empty() {
            return Ok(adapters);
        }
        let idle = "no provider has an adapter with an IP address; give it one, and see Get-NetAdapterRdma";
        Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Unavailable, idle)))
    }
}

impl Backend for NetworkDirect {
    fn adapters(&self) -> Result<Vec<AdapterInfo>> {
        self.list(None)
    }

    fn find(&self, address: IpAddr) -> Result<Option<AdapterInfo>> {
        Ok(self.list(Some(address))?.into_iter().find(|adapter| adapter.addresses.contains(&address)))
    }

    fn open(&self, adapter: &AdapterInfo, address: IpAddr) -> Result<Box<dyn Device>> {
        let has_it =
            |it: &Loaded| it.name(adapter.id) == adapter.name && it.resolve(address) == Some(adapter.id);
        let provider = self.providers()?.into_iter().flatten().find(has_it);
        let provider = provider.ok_or_else(|| Error::new(ErrorKind::Unavailable, "its provider has gone"))?;
        Ok(Box::new(NdDevice::new(provider.open(adapter.id)?, address)?))
    }
}
