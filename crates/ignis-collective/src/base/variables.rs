//! The names of Ignis's environment variables, so that a misspelt one does not go unnoticed.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ignis_os::descriptors::StandardError;

/// What users set. Some are read by other crates, or by the Python package.
const SETTINGS: [&str; 21] = [
    "IGNIS_ADVERTISE",
    "IGNIS_ALGORITHM",
    "IGNIS_CUDA_DRIVER",
    "IGNIS_CUDA_ON_FAILURE",
    "IGNIS_CUDA_PATH",
    "IGNIS_CUDA_WAIT",
    "IGNIS_ENCRYPT",
    "IGNIS_INTERFACE",
    "IGNIS_JOB",
    "IGNIS_LOG",
    "IGNIS_ND_PROVIDER",
    "IGNIS_PEER_TIMEOUT",
    "IGNIS_PORTS",
    "IGNIS_RDMA_ADDR",
    "IGNIS_RDMA_PROVIDER",
    "IGNIS_RDMA_TRAFFIC_CLASS",
    "IGNIS_REPLACE_GLOO",
    "IGNIS_REPRODUCIBLE",
    "IGNIS_TIMEOUT",
    "IGNIS_TOKEN",
    "IGNIS_TRANSPORT",
];

/// What Ignis's own tests and scripts set, beside the names that start with `IGNIS_TEST_`.
const OF_TESTS: [&str; 3] = ["IGNIS_RDMA_DEVICE", "IGNIS_RDMA_GID_INDEX", "IGNIS_STAND_IN"];

fn is_known(name: &str) -> bool {
    SETTINGS.contains(&name) || OF_TESTS.contains(&name) || name.starts_with("IGNIS_TEST_")
}

/// The warning about a variable, if it seems meant for Ignis and has no effect.
fn warning(name: &str) -> Option<String> {
    let capitals = name.to_uppercase();
    // Windows ignores the case of names.
    if is_known(if cfg!(windows) { &capitals } else { name }) {
        return None;
    }
    // Most variables are other programs', and comparing each with every setting would take a millisecond.
    if strsim::osa_distance(&String::from_iter(capitals.chars().take(6)), "IGNIS_") > 2 {
        return None;
    }
    let distance = |setting: &&str| strsim::osa_distance(&capitals, setting);
    // A name that was cut short or extended is nearer than its distance says.
    let overlaps = |setting: &str| setting.starts_with(&capitals) || capitals.starts_with(setting);
    let nearest = SETTINGS.into_iter().min_by_key(|setting| (!overlaps(setting), distance(setting)))?;
    // Short names are always a few letters apart, however unlike they are.
    let hint = match overlaps(nearest) || distance(&nearest) <= 2.max(capitals.len() / 5) {
        true => format!("the nearest is {nearest}"),
        false => format!("the settings are {}", SETTINGS.join(", ")),
    };
    (capitals.starts_with("IGNIS_") || distance(&nearest) <= 1)
        .then(|| format!("{name} is not a setting and has no effect; {hint}"))
}

/// Warns of each misspelt variable, once in a process. It is no error, since a stray variable does no harm.
pub fn warn_of_unknown() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.swap(true, Relaxed) {
        for warning in std::env::vars_os().filter_map(|(name, _)| warning(&name.to_string_lossy())) {
            StandardError::print_line(&format!("ignis: warning: {warning}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::path::Path;

    use super::*;

    #[test]
    fn a_misspelt_name_gets_the_nearest() {
        for (typed, nearest) in [
            ("TIMOUT", "TIMEOUT"),
            ("TRANSPROT", "TRANSPORT"),
            ("PEERTIMEOUT", "PEER_TIMEOUT"),
            ("RDMA_ADDRESS", "RDMA_ADDR"),
            ("LOG_LEVEL", "LOG"),
            ("ALGO", "ALGORITHM"),
        ] {
            let said = warning(&format!("IGNIS_{typed}")).unwrap();
            assert!(said.ends_with(&format!("the nearest is IGNIS_{nearest}")), "{said}");
        }
        assert!(warning("INGIS_LOG").is_some());
        assert!(warning("IGNIS_DEBUG").unwrap().contains("the settings are"));
        assert_eq!(warning("ignis_log").is_some(), cfg!(unix));
        assert_eq!(
            ["IGNIS_LOG", "IGNIS_TEST_GPU", "RUST_LOG", "NCCL_TIMEOUT"].map(warning),
            [const { None }; 4]
        );
    }

    fn collect_names(path: &Path, names: &mut BTreeSet<String>) {
        if let Ok(entries) = fs::read_dir(path) {
            entries.for_each(|entry| collect_names(&entry.unwrap().path(), names));
        } else if !path.ends_with("base/variables.rs") {
            let text = fs::read_to_string(path).unwrap_or_default();
            let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
            names.extend(words.filter(|word| word.starts_with("IGNIS_") && word.len() > 6).map(Into::into));
        }
    }

    #[test]
    fn the_list_has_the_names_that_the_project_uses_and_no_others() {
        let (root, mut names) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), BTreeSet::new());
        for folder in ["crates", "python", "scripts", "docs", ".ci", "README.md"] {
            collect_names(&root.join(folder), &mut names);
        }
        // This is a constant.
        names.remove("IGNIS_PROVIDER_ID");
        names.retain(|name| !name.starts_with("IGNIS_TEST_"));
        assert_eq!(names, SETTINGS.into_iter().chain(OF_TESTS).map(String::from).collect());
    }
}
