//! The settings of the RDMA transport.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ignis_rdma::{Adapter, AdapterBuilder, Provider, QueuePairOptions};

use crate::Result;
use crate::base::settings::Settings;

#[derive(Clone, Default)]
pub struct Options {
    pub provider: Option<Provider>,
    /// The addresses of the only adapters to use, unless it is empty.
    pub addresses: Vec<IpAddr>,
    pub nd_provider: Option<PathBuf>,
    pub traffic_class: Option<u8>,
    pub peer_timeout: Duration,
    /// Whether a connection that cannot use RDMA fails, rather than take TCP.
    pub is_required: bool,
}

/// Communicators share connections if this text is equal, which their timeouts do not prevent.
impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.provider, &self.addresses, &self.nd_provider, self.traffic_class).fmt(formatter)
    }
}

impl Options {
    pub fn read(settings: &Settings, is_required: bool) -> Result<Self> {
        let provider = |text: &str| text.parse().map_err(|_| "use auto, soft, verbs or networkdirect");
        let addresses = |text: &str| {
            let each = text.split(',').map(|address| address.trim().trim_matches(['[', ']']).parse());
            each.collect::<Result<_, _>>()
                .map_err(|_| "give a local IP address, or several with commas; `ignis rdma` lists them")
        };
        let class = |text: &str| {
            let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
            hexadecimal
                .map_or_else(|| text.parse(), |digits| u8::from_str_radix(digits, 16))
                .map_err(|_| "give a number from 0 to 255, which is the DSCP times 4 plus the ECN bits")
        };
        Ok(Self {
            provider: settings.parse("IGNIS_RDMA_PROVIDER", provider)?,
            addresses: settings.parse("IGNIS_RDMA_ADDR", addresses)?.unwrap_or_default(),
            nd_provider: settings.chosen("IGNIS_ND_PROVIDER").map(Into::into),
            traffic_class: settings.parse("IGNIS_RDMA_TRAFFIC_CLASS", class)?,
            peer_timeout: settings.peer_timeout,
            is_required,
        })
    }

    /// Whether software may stand in for a card. The tests of `auto` have no card.
    pub fn allows_software(&self) -> bool {
        self.is_required || std::env::var_os("IGNIS_TEST_SOFT_UNDER_AUTO").is_some()
    }

    pub fn builder(&self, provider: Provider) -> AdapterBuilder {
        self.nd_provider.iter().fold(Adapter::builder().provider(provider), AdapterBuilder::nd_provider)
    }

    /// What the settings ask of every queue pair.
    pub fn queue_pair(&self) -> QueuePairOptions {
        QueuePairOptions::default().outlasting(self.peer_timeout).traffic_class(self.traffic_class)
    }
}

#[test]
fn settings_are_read_as_people_type_them() {
    let read = |name, value: &str| {
        let choices =
            crate::base::settings::Choices { named: [(name, value.into())].into(), ..Default::default() };
        Options::read(&choices.resolve().0, false)
    };
    let class = |text| read("IGNIS_RDMA_TRAFFIC_CLASS", text).map(|options| options.traffic_class);
    assert_eq!([" 106 ", "0x68", "Auto"].map(|text| class(text).unwrap()), [Some(106), Some(104), None]);
    assert!(
        ["256", "-1", "high"].iter().all(|text| class(text).unwrap_err().to_string().contains("0 to 255"))
    );
    assert_eq!(read("IGNIS_RDMA_ADDR", "192.0.2.1, [::1]").unwrap().addresses.len(), 2);
}
