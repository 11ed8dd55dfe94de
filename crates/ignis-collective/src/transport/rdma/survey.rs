//! Finds the host's cards, those that no provider can open included, and says what a rank makes of each.

#![forbid(unsafe_code)]

use std::net::IpAddr;

use ignis_rdma::{AdapterInfo, Provider};

use super::choice::{self, Role};
use super::options::Options;
use crate::base::settings::{HostRanks, Settings};
use crate::transport::{TransportFactory, required};

pub struct Survey {
    pub cards: Vec<(AdapterInfo, Role)>,
    /// The devices that only the kernel lists, with the reason.
    pub unopened: Vec<(String, String)>,
    /// Why the provider for cards has none.
    pub failure: Option<ignis_rdma::Error>,
}

/// What `ignis info` shows of a card.
#[derive(Debug)]
pub struct CardReport {
    /// The device's name.
    pub name: String,
    /// All that its provider knows, if that can open it.
    pub info: Option<AdapterInfo>,
    /// Why collectives pass it over, if they do.
    pub passed_over: Option<String>,
}

impl Survey {
    pub fn take(options: &Options, ranks: &HostRanks) -> Self {
        let usual = if cfg!(windows) { Provider::NetworkDirect } else { Provider::Verbs };
        let provider = options.provider.filter(|&it| it != Provider::Soft).unwrap_or(usual);
        if options.provider == Some(Provider::Soft) {
            let why = || "IGNIS_RDMA_PROVIDER is soft".into();
            let unopened = kernel_devices().into_iter().map(|name| (name, why())).collect();
            return Self { cards: Vec::new(), unopened, failure: None };
        }
        let (mut cards, failure) = match options.builder(provider).adapters(provider) {
            Ok(cards) => (cards, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        // This puts mlx5_2 before mlx5_10.
        cards.sort_by_cached_key(|card| (card.name.len(), card.name.clone()));
        let why = failure.as_ref().map_or(
            "libibverbs cannot open it; install its driver's part of rdma-core, and check /dev/infiniband"
                .into(),
            ToString::to_string,
        );
        let unopened =
            kernel_devices().into_iter().filter(|name| cards.iter().all(|card| card.name != *name));
        let unopened = unopened.map(|name| (name, why.clone())).collect();
        let roles = choice::choose(&cards, options, ranks);
        Self { cards: cards.into_iter().zip(roles).collect(), unopened, failure }
    }

    pub fn reports(&self) -> Vec<CardReport> {
        let opened = self.cards.iter().map(|(info, role)| CardReport {
            name: info.name.clone(),
            info: Some(info.clone()),
            passed_over: match role {
                Role::Own => None,
                Role::Spare(why) | Role::Unusable(why) => Some(why.clone()),
            },
        });
        let unopened = self.unopened.iter().cloned();
        opened
            .chain(unopened.map(|(name, why)| CardReport { name, info: None, passed_over: Some(why) }))
            .collect()
    }

    /// The cards that work, each with its address and whether it is the rank's own.
    pub fn usable(&self, options: &Options, advertised: &[IpAddr]) -> Vec<(Provider, IpAddr, bool)> {
        let usable = self.cards.iter().filter(|(_, role)| !matches!(role, Role::Unusable(_)));
        let place = |(card, role): &(AdapterInfo, Role)| {
            Some((card.provider, choice::address(card, options, advertised)?, *role == Role::Own))
        };
        usable.filter_map(place).collect()
    }

    /// Why the rank has no card, if it has none.
    pub fn lack(&self) -> Option<String> {
        let each = self.reports().into_iter().map(|it| Some(format!("{}: {}", it.name, it.passed_over?)));
        let each = each.collect::<Option<Vec<_>>>()?;
        Some(match &self.failure {
            Some(failure) => failure.to_string(),
            None if each.is_empty() => "no card was found".into(),
            None => each.join("; "),
        })
    }
}

/// Linux's RDMA devices. They are listed even where a library or a device file is missing.
fn kernel_devices() -> Vec<String> {
    let folder = cfg!(target_os = "linux").then(|| std::fs::read_dir("/sys/class/infiniband").ok()).flatten();
    let mut names: Vec<String> =
        folder.into_iter().flatten().flatten().map(|it| it.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// The host's cards as this process would use them, and why it would use none, if so.
pub fn report(settings: &Settings) -> crate::Result<(Vec<CardReport>, Option<String>)> {
    let required = required(settings)?.map(|factory| factory.name());
    let survey = Survey::take(&Options::read(settings, required.is_some())?, &settings.host_ranks());
    let mut reports = survey.reports();
    let forbidden = match required.filter(|&name| name != super::Factory.name()) {
        Some(name) => Some(format!("IGNIS_TRANSPORT is {name}")),
        None => settings.encrypt.then(|| super::NOT_ENCRYPTED.into()),
    };
    for report in &mut reports {
        report.passed_over = report.passed_over.take().or(forbidden.clone());
    }
    Ok((reports, forbidden.or(survey.lack())))
}
