//! Being one of several processes that `mpirun` or `srun` has started.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use candle_tune::Result;
use candle_tune::train::Cluster;

static LOCAL_RANK: AtomicUsize = AtomicUsize::new(0);

#[derive(clap::Args)]
#[command(next_help_heading = "Several ranks")]
pub struct RankArgs {
    /// Under mpirun or srun, run on its own, as for a sweep of separate runs
    #[arg(long)]
    alone: bool,
    /// End the job if a rank keeps the others waiting this long
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = clap::value_parser!(u64).range(1..))]
    rank_timeout: u64,
}

impl RankArgs {
    pub fn join(&self) -> Result<Cluster> {
        if self.alone {
            return Ok(Cluster::default());
        }
        let cluster = Cluster::join(Duration::from_secs(self.rank_timeout)).map_err(|fault| {
            candle_tune::Error::new(
                fault.kind(),
                format!("{fault}. For separate runs, give --alone"),
            )
        })?;
        LOCAL_RANK.store(cluster.local_rank(), Relaxed);
        Ok(cluster)
    }
}

/// This process's number among the ranks on its machine.
pub fn local_rank() -> usize {
    LOCAL_RANK.load(Relaxed)
}

/// A rank's share of its machine's cores, unless it has them all or the user has chosen.
pub fn threads(cluster: &Cluster) -> Result<Option<usize>> {
    let is_open = cluster.local_size() > 1 && std::env::var_os("RAYON_NUM_THREADS").is_none();
    Ok(Some(cluster.threads()?).filter(|_| is_open))
}
