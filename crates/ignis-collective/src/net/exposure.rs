//! What a firewall or NAT lets through to this host: `IGNIS_PORTS` and `IGNIS_ADVERTISE`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;

use ignis_os::{descriptors, limits};

use super::parse_address;
use crate::base::settings::{Settings, unreadable};
use crate::{Error, Result};

pub(super) const PORTS: &str = "IGNIS_PORTS";
const ADVERTISE: &str = "IGNIS_ADVERTISE";

/// An address or a name, and the port there that leads to the first of `IGNIS_PORTS`.
type Place = (String, Option<u16>);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Exposure {
    pub ports: Option<RangeInclusive<u16>>,
    places: Vec<Place>,
}

impl Exposure {
    pub fn read(settings: &Settings) -> Result<Self> {
        let ports = settings.parse(PORTS, parse_ports)?;
        let places = settings.parse(ADVERTISE, |text| parse_places(text, ports.as_ref()))?;
        Ok(Self { ports, places: places.unwrap_or_default() })
    }

    /// Whether peers dial other addresses than this host's own.
    pub fn is_forwarded(&self) -> bool {
        !self.places.is_empty()
    }

    pub(super) fn translates_ports(&self) -> bool {
        self.places.iter().any(|(_, port)| port.is_some())
    }

    pub(super) fn without_forwarding(self) -> Self {
        Self { places: Vec::new(), ..self }
    }

    /// The addresses that lead to this host's `port`. Names are looked up now.
    pub(super) fn addresses(&self, port: u16) -> Result<Vec<SocketAddr>> {
        let offset = self.ports.as_ref().map_or(0, |ports| port.saturating_sub(*ports.start()));
        let mut addresses = Vec::new();
        for (host, first) in &self.places {
            for address in resolve(host, first.map_or(port, |first| first.saturating_add(offset)))? {
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        Ok(addresses)
    }
}

fn parse_port(text: &str) -> Option<u16> {
    text.trim().parse().ok().filter(|&port| port != 0)
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let ports = parse_port(first).zip(parse_port(last)).map(|(first, last)| first..=last);
    ports
        .filter(|ports| !ports.is_empty())
        .ok_or("give a port from 1 to 65535, or a range such as 30000-30003")
}

fn parse_place(text: &str) -> Option<Place> {
    let (host, port) = match text.rsplit_once(':').filter(|_| parse_address(text).is_none()) {
        Some((host, port)) => (host.trim(), Some(parse_port(port)?)),
        None => (text, None),
    };
    let is_name = host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter))
        && host.chars().any(|letter| letter.is_ascii_alphabetic());
    parse_address(host).map_or(is_name, |ip| !ip.is_unspecified()).then(|| (host.to_owned(), port))
}

fn parse_places(text: &str, ports: Option<&RangeInclusive<u16>>) -> Result<Vec<Place>, &'static str> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let places = items.map(parse_place).collect::<Option<Vec<_>>>().filter(|places| !places.is_empty());
    let places = places.ok_or(
        "give the address or name that peers should dial, such as 203.0.113.5, node1:40000 or [2001:db8::5]:40000",
    )?;
    for first in places.iter().filter_map(|(_, port)| *port) {
        let ports = ports.ok_or("it has a port, so set IGNIS_PORTS to the port that is forwarded to")?;
        first
            .checked_add(ports.end() - ports.start())
            .ok_or("its port stands for the first of IGNIS_PORTS, and the last would then be above 65535")?;
    }
    Ok(places)
}

fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let is_localhost = host.eq_ignore_ascii_case("localhost");
    if let Some(ip) = parse_address(host).or(is_localhost.then_some(Ipv4Addr::LOCALHOST.into())) {
        return Ok(vec![(ip, port).into()]);
    }
    let found = descriptors::open_inside(|| (host, port).to_socket_addrs()).map_err(|error| {
        match limits::is_exhaustion(&error) {
            true => Error::system(format_args!("look up {host}"), error),
            false => {
                unreadable(ADVERTISE, host, format!("{error}; give an address, or a name that resolves here"))
            }
        }
    })?;
    let found: Vec<_> = found.filter(|address| !address.ip().is_loopback()).collect();
    match found.is_empty() {
        true => Err(unreadable(ADVERTISE, host, "this host takes that name for loopback; give the address")),
        false => Ok(found),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_as_people_type_them() {
        assert_eq!(["30000", "1 - 65535", "7:9"].map(parse_ports), [30000..=30000, 1..=65535, 7..=9].map(Ok));
        for text in ["", "0", "0-5", "9-7", "1-65536", "-3", "1-2-3", "http"] {
            assert!(parse_ports(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_forwarded_port_stands_for_the_first_of_the_range() {
        let ports = Some(30000..=30003);
        let text = "192.0.2.1, 192.0.2.2:40000,2001:db8::5,[2001:db8::6]:65532,LocalHost,192.0.2.1";
        let exposure = Exposure { places: parse_places(text, ports.as_ref()).unwrap(), ports };
        assert_eq!(
            format!("{:?}", exposure.addresses(30003).unwrap()),
            "[192.0.2.1:30003, 192.0.2.2:40003, [2001:db8::5]:30003, [2001:db8::6]:65535, 127.0.0.1:30003]"
        );
    }

    #[test]
    fn what_no_peer_could_dial_is_refused() {
        for text in [",", "0.0.0.0", "[::]:1", "a:0", "a:", ":1", "a b", "tcp://a", "10.0.1", "a:65533"] {
            assert!(parse_places(text, Some(&(30000..=30003))).is_err(), "{text}");
        }
        assert!(parse_places("a:1", None).unwrap_err().contains(PORTS));
    }
}
