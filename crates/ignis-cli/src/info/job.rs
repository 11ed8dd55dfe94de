//! The launcher and the settings that a rank started here would find.

use std::collections::BTreeMap;

use ignis::Communicator;
use ignis::raw::Launch;
use serde_json::json;

use super::{Facts, availability};

pub fn facts() -> Facts {
    let launcher = match Launch::detect() {
        Ok(launch) => {
            json!(launch.map(|it| json!({ "name": it.launcher, "rank": it.rank, "ranks": it.size })))
        }
        failed => availability(failed),
    };
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    let ours = variables.filter(|(name, _)| name.starts_with("IGNIS_"));
    let settings: BTreeMap<_, _> = ours
        .map(|(name, value)| if name == "IGNIS_TOKEN" { (name, "(set)".into()) } else { (name, value) })
        .collect();
    let problem = Communicator::builder().dynamic().check().err().map(|error| error.to_string());
    vec![("launcher", launcher), ("settings", json!(settings)), ("settings_problem", json!(problem))]
}
