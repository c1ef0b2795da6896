//! Finds out whether a launcher has started several ranks.

use std::time::Duration;

use super::Cluster;
use crate::error::Result;

/// Where Open MPI, MPICH's family and `srun` give the number of ranks.
const SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

impl Cluster {
    /// Joins the job if `mpirun` or `srun` has started several ranks, and is otherwise on its own.
    /// Call it once. If a rank is waited for longer than `timeout`, MPI aborts the whole job.
    ///
    /// # Errors
    ///
    /// If there are several ranks, but the feature `mpi` is off or the launcher has not connected them.
    pub fn join(timeout: Duration) -> Result<Self> {
        let size = SIZES
            .into_iter()
            .find_map(|name| Some((name, std::env::var(name).ok()?.parse().ok()?)));
        match size {
            Some((variable, size @ 2..)) => connect(variable, size, timeout),
            _ => Ok(Self::default()),
        }
    }
}

#[cfg(feature = "mpi")]
fn connect(variable: &str, size: usize, timeout: Duration) -> Result<Cluster> {
    let (group, places) = super::mpi::Mpi::start(timeout)?;
    let cluster = Cluster::new(group, places);
    crate::error::ensure!(
        cluster.size() == size,
        Config,
        "{variable} says that there are {size} ranks, but MPI has connected {}. Use the `mpirun` of the MPI \
         that this was built with, or `srun --mpi=pmix`",
        cluster.size()
    );
    Ok(cluster)
}

#[cfg(not(feature = "mpi"))]
fn connect(variable: &str, size: usize, _: Duration) -> Result<Cluster> {
    Err(crate::error::error!(
        Config,
        "{variable} says that this is one of {size} ranks, but the build has no MPI, so each would \
         train alone; build with the feature `mpi`"
    ))
}
