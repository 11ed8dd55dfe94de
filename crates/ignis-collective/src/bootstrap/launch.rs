//! What a launcher says about this process, through the environment.

#![forbid(unsafe_code)]

use crate::base::settings::{unreadable, variable};
use crate::{Error, ErrorKind, Result};

/// PyTorch's default.
const DEFAULT_PORT: u16 = 29500;

/// This process's place in a launched job.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// The launcher, for people to read.
    pub launcher: &'static str,
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Rank 0's host, unless all ranks are on this one.
    pub(super) master: Option<String>,
    pub(super) port: u16,
    /// Whether torchrun's store already listens on that port.
    pub(super) store_holds_port: bool,
    /// Tells this job from others on the host.
    pub(super) job: Vec<String>,
    /// A random key that the launcher gave all ranks.
    pub(super) secret: Option<String>,
}

struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// Any of these counts the ranks of this host.
    local_size: &'static [&'static str],
    job: &'static [&'static str],
    secret: Option<&'static str>,
}

/// Inner launchers first: torchrun may run under mpirun, and either under Slurm.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        name: "torchrun or ignis run",
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: &["LOCAL_WORLD_SIZE"],
        // Not TORCHELASTIC_RESTART_COUNT: each node's agent keeps a count of its own.
        job: &["IGNIS_JOB", "TORCHELASTIC_RUN_ID"],
        secret: None,
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
        secret: Some("OMPI_MCA_orte_precondition_transports"),
    },
    Launcher {
        name: "MPICH or MS-MPI",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: &["MPI_LOCALNRANKS"],
        job: &["PMI_KVS"],
        secret: None,
    },
    Launcher {
        name: "Slurm",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: &[],
        job: &[],
        secret: None,
    },
];

impl Launch {
    /// `None` if no launcher started this process.
    pub fn detect() -> Result<Option<Self>> {
        Self::read(&variable)
    }

    fn read(get: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            get(name)
                .map(|text| text.parse::<usize>().map_err(|_| unreadable(name, &text, "give a whole number")))
                .transpose()
        };
        let Some(launcher) =
            LAUNCHERS.iter().find(|launcher| get(launcher.rank).is_some() && get(launcher.size).is_some())
        else {
            // Running alone in spite of this would give sums that look right and are not.
            return match number("WORLD_SIZE")? {
                Some(size) if size > 1 => Err(unreadable("WORLD_SIZE", &size.to_string(), "set RANK too")),
                _ => Ok(None),
            };
        };
        let (rank, size) = (number(launcher.rank)?.unwrap_or(0), number(launcher.size)?.unwrap_or(0));
        if rank >= size {
            return Err(unreadable(
                launcher.rank,
                &rank.to_string(),
                format!("it must be below {}={size}", launcher.size),
            ));
        }
        // srun sets some launchers' variables too, so a step of the same size describes this job.
        let step = |name| get(name).filter(|_| get("SLURM_STEP_NUM_TASKS") == Some(size.to_string()));
        let all_here =
            match launcher.local_size.iter().find_map(|name| number(name).transpose()).transpose()? {
                Some(local_size) => Some(local_size == size),
                None => step("SLURM_STEP_NUM_NODES").map(|nodes| nodes == "1"),
            };
        let master =
            get("MASTER_ADDR").or_else(|| step("SLURM_STEP_NODELIST").map(|nodes| first_node(&nodes)));
        if all_here == Some(false) && master.is_none() {
            let message = format!(
                "{} started ranks on several hosts; set MASTER_ADDR to rank 0's host for all of them",
                launcher.name
            );
            return Err(Error::new(ErrorKind::InvalidSetting, message));
        }
        let master = master.filter(|_| all_here != Some(true));

        let steps = ["SLURM_JOB_ID", "SLURM_STEP_ID"].into_iter().filter_map(step);
        let mut job: Vec<String> = launcher.job.iter().filter_map(|name| get(name)).chain(steps).collect();
        let port = match get("MASTER_PORT") {
            Some(text) => text
                .parse()
                .ok()
                .filter(|&port| port > 0)
                .ok_or_else(|| unreadable("MASTER_PORT", &text, "give a port from 1 to 65535"))?,
            None if job.is_empty() => DEFAULT_PORT,
            // Below the ports that systems hand out by themselves.
            None => {
                20000
                    + u16::from_le_bytes(blake3::hash(job.join("/").as_bytes()).as_bytes().as_chunks().0[0])
                        % 9000
            }
        };
        if let Some(descriptor) = get("PMI_FD")
            .and_then(|text| text.parse().ok())
            .filter(|_| master.is_none() && launcher.rank == "PMI_RANK")
        {
            // MPICH names no job, but its ranks on a host share the process at the other end of this socket.
            job.extend(ignis_os::local::inherited_peer_id(descriptor).map(|process| process.to_string()));
        }
        let store_holds_port =
            get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text.eq_ignore_ascii_case("true"));
        Ok(Some(Self {
            launcher: launcher.name,
            rank,
            size,
            master,
            port,
            store_holds_port,
            job,
            secret: launcher.secret.and_then(get),
        }))
    }
}

/// The first name of a Slurm list such as `gpu[07-09,12],cpu1`.
fn first_node(list: &str) -> String {
    let (mut name, mut in_brackets, mut skipping) = (String::new(), false, false);
    for letter in list.chars() {
        match letter {
            '[' | ']' => (in_brackets, skipping) = (letter == '[', false),
            ',' if !in_brackets => break,
            ',' | '-' if in_brackets => skipping = true,
            _ if !skipping => name.push(letter),
            _ => {}
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Launch>> {
        let pairs: Vec<_> = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect();
        Launch::read(&|name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    fn summary(variables: &str) -> (usize, usize, Option<String>) {
        let launch = read(variables).unwrap().unwrap();
        (launch.rank, launch.size, launch.master)
    }

    #[test]
    fn each_launcher_is_recognised() {
        assert_eq!(summary("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=nowhere"), (1, 2, None));
        assert_eq!(summary("RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a"), (1, 4, Some("a".into())));
        assert_eq!(
            summary("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3"),
            (2, 3, None)
        );
        assert_eq!(summary("PMI_RANK=0 PMI_SIZE=2 PMI_KVS=7d1c"), (0, 2, None));
        let slurm =
            "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu-[07-08]";
        assert_eq!(summary(slurm), (5, 8, Some("gpu-07".into())));
        assert_eq!(summary(&format!("{slurm} RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4")), (3, 4, None));
    }

    #[test]
    fn a_batch_script_is_not_a_rank() {
        assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=9").unwrap(), None);
    }

    #[test]
    fn errors_name_the_variable() {
        for (variables, name) in [
            ("RANK=two WORLD_SIZE=4", "RANK"),
            ("RANK=4 WORLD_SIZE=4", "WORLD_SIZE=4"),
            ("WORLD_SIZE=4", "RANK"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000", "MASTER_PORT"),
            ("PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2", "MASTER_ADDR"),
        ] {
            assert!(read(variables).unwrap_err().to_string().contains(name), "{variables}");
        }
    }

    #[test]
    fn slurm_lists_give_their_first_node() {
        for (list, first) in
            [("a", "a"), ("a1,b2", "a1"), ("n[3,5-7],m", "n3"), ("r[1-2]n[01-04]-ib", "r1n01-ib")]
        {
            assert_eq!(first_node(list), first);
        }
    }
}
