//! The processes that decode one model together. Usually there is one, and nothing is exchanged.

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(not(feature = "mpi"))]
#[path = "no_mpi.rs"]
mod mpi;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tritpack_ternary::{Code, Error, Result};

use self::mpi::World;

/// What a rank has spent on exchanging activations.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Collective operations.
    pub exchanges: u64,
    /// Bytes received from other ranks.
    pub bytes: u64,
    /// Time in them, which includes waiting for the slowest rank.
    pub wait: Duration,
}

struct Job {
    world: World,
    /// The ranks that `mpirun` started on this node, this one included.
    neighbours: usize,
    /// Also keeps two threads from calling MPI at once.
    exchange: Mutex<Exchange>,
}

#[derive(Default)]
struct Exchange {
    traffic: Traffic,
    sent: Vec<f32>,
    received: Vec<f32>,
}

/// This process's place among those of its job. The default is to be alone.
#[derive(Clone, Default)]
pub struct Ranks {
    rank: usize,
    others: usize,
    job: Option<Arc<Job>>,
}

impl std::fmt::Debug for Ranks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.count())
    }
}

/// The rank and job size that a launcher announced: Open MPI's, then Hydra's (MPICH, Intel MPI)
/// and `srun --mpi=pmi2`, then `srun --mpi=pmix`. Plain `srun` starts independent tasks.
pub fn launch() -> Option<(usize, usize)> {
    let number = |name: &str| std::env::var(name).ok()?.parse().ok();
    let variables = [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ];
    let launch =
        variables.into_iter().find_map(|(rank, size)| Some((number(rank)?, number(size)?)));
    launch.filter(|&(_, size)| size > 1)
}

impl Ranks {
    /// Joins the job that a launcher started this process in, if one did.
    pub fn join() -> Result<Self> {
        let Some((_, launched)) = launch() else { return Ok(Self::default()) };
        let world = World::join()?;
        let (rank, count) = world.place();
        if count != launched {
            return Err(Error::refused(
                Code::WrongLauncher,
                format!("the launcher started {launched} ranks, but MPI found {count}"),
                "use the `mpirun` of the MPI library that tritpack was built with",
            ));
        }
        let local = std::env::var("OMPI_COMM_WORLD_LOCAL_SIZE").ok().and_then(|n| n.parse().ok());
        let neighbours = local.unwrap_or(1_usize).max(1);
        let job = Job { world, neighbours, exchange: Mutex::default() };
        Ok(Self { rank, others: count - 1, job: Some(Arc::new(job)) })
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn count(&self) -> usize {
        self.others + 1
    }

    /// This rank's stretch of `count` things. It is empty for some if there are too few.
    pub fn share(&self, count: usize) -> Range<usize> {
        self.share_of(self.rank, count)
    }

    fn share_of(&self, rank: usize, count: usize) -> Range<usize> {
        count * rank / self.count()..count * (rank + 1) / self.count()
    }

    fn locked(&self) -> Option<(&World, MutexGuard<'_, Exchange>)> {
        let job = self.job.as_ref()?;
        Some((&job.world, job.exchange.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Completes rows of `width` values, of which each rank has its share in steps of `unit`.
    pub fn gather(&self, rows: &mut [f32], width: usize, unit: usize) {
        let Some((world, mut exchange)) = self.locked().filter(|_| !rows.is_empty()) else {
            return;
        };
        let (start, Exchange { traffic, sent, received }) = (Instant::now(), &mut *exchange);
        let columns = |rank| {
            let share = self.share_of(rank, width / unit);
            share.start * unit..share.end * unit
        };
        sent.clear();
        rows.chunks(width).for_each(|row| sent.extend(&row[columns(self.rank)]));
        received.resize(rows.len(), 0.0);
        let sizes = (0..self.count()).map(|rank| rows.len() / width * columns(rank).len());
        world.all_gather(
            bytemuck::cast_slice(sent),
            sizes.map(|n| 4 * n),
            bytemuck::cast_slice_mut(received),
        );
        let mut rest = &received[..];
        for columns in (0..self.count()).map(columns) {
            for row in rows.chunks_mut(width) {
                let (part, later) = rest.split_at(columns.len());
                row[columns.clone()].copy_from_slice(part);
                rest = later;
            }
        }
        traffic.exchanges += 1;
        traffic.bytes += 4 * (received.len() - sent.len()) as u64;
        traffic.wait += start.elapsed();
    }

    /// Every rank's `value`, in the order of the ranks.
    pub fn all<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let Some((world, _exchange)) = self.locked() else { return Ok(vec![value]) };
        let sent = serde_json::to_vec(&value).expect("plain data serializes");
        let mut sizes = vec![[0; 8]; self.count()];
        world.all_gather(
            &(sent.len() as u64).to_le_bytes(),
            (0..self.count()).map(|_| 8),
            sizes.as_flattened_mut(),
        );
        let sizes = sizes.iter().map(|&size| u64::from_le_bytes(size) as usize);
        let mut received = vec![0; sizes.clone().sum()];
        world.all_gather(&sent, sizes.clone(), &mut received);
        let mut rest = &received[..];
        let values = sizes.enumerate().map(|(rank, size)| {
            let (theirs, later) = rest.split_at(size);
            rest = later;
            serde_json::from_slice(theirs)
                .map_err(|_| disagreement(format!("rank {rank} is doing other work")))
        });
        values.collect()
    }

    /// Fails on every rank unless all have the same `value`.
    pub fn agree(&self, what: &str, value: impl ToString) -> Result<()> {
        let values = self.all(value.to_string())?;
        match values.iter().position(|value| *value != values[0]) {
            Some(odd) => Err(disagreement(format!(
                "rank {odd} differs from rank 0 in its {what}: {} against {}",
                values[odd], values[0]
            ))),
            None => Ok(()),
        }
    }

    /// Fails on every rank unless all have the same text.
    pub fn agree_on_tokens(&self, tokens: &[u32]) -> Result<()> {
        let digest = BuildHasherDefault::<DefaultHasher>::new().hash_one(tokens);
        self.agree("text", format!("{} tokens with digest {digest:016x}", tokens.len()))
    }

    /// This rank's part of the `cores` that it may run on, which ranks on its node may share.
    pub fn own_cores(&self, cores: usize) -> usize {
        let neighbours = self.job.as_ref().map_or(1, |job| job.neighbours);
        (cores / neighbours).max(1)
    }

    /// What this rank has exchanged so far.
    pub fn traffic(&self) -> Traffic {
        self.locked().map(|(_, exchange)| exchange.traffic).unwrap_or_default()
    }

    /// Ends every process of the job, which may be waiting for this one.
    pub fn abort(&self, exit_code: u8) {
        if let Some(job) = &self.job {
            job.world.abort(exit_code);
        }
    }
}

fn disagreement(message: String) -> Error {
    let hint = "give every rank the same build, the same options and a copy of the same files";
    Error::refused(Code::RanksDisagree, message, hint)
}
