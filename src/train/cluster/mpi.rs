//! The process group on MPI.

use std::time::{Duration, Instant};

use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::request::{LocalScope, Request, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use parking_lot::Mutex;

use super::ProcessGroup;
use crate::error::{Result, error};

/// MPI counts in 32 bits.
const MOST_VALUES: usize = 1 << 30;

pub(super) struct Mpi {
    /// The lock lets one thread call at a time.
    universe: Mutex<Universe>,
    timeout: Duration,
}

impl Mpi {
    /// With this process's rank and the size, of the job and on its machine.
    pub fn start(timeout: Duration) -> Result<(Self, [[usize; 2]; 2])> {
        let (universe, _) =
            mpi::initialize_with_threading(Threading::Serialized).ok_or_else(|| {
                error!(Config, "MPI has been started already; join once, and clone the `Cluster`")
            })?;
        let world = universe.world();
        let places = [&world, &world.split_shared(0)]
            .map(|group| [group.rank(), group.size()].map(|n| n as usize));
        Ok((Self { universe: Mutex::new(universe), timeout }, places))
    }

    fn with_world<T>(&self, work: impl FnOnce(&SimpleCommunicator) -> T) -> T {
        work(&self.universe.lock().world())
    }

    /// Data moves only while the request is tested, so `may_doze` is for a wait for other ranks.
    /// A collective cannot be withdrawn, which leaves only aborting.
    fn wait<'a, D: ?Sized>(&self, mut request: Request<'a, D, &LocalScope<'a>>, may_doze: bool) {
        let start = Instant::now();
        while let Err(pending) = request.test() {
            request = pending;
            if start.elapsed() > self.timeout {
                let (world, seconds) = (SimpleCommunicator::world(), self.timeout.as_secs());
                eprintln!(
                    "error: rank {} has waited {seconds} s for the others, so one has died or hangs",
                    world.rank()
                );
                world.abort(1);
            } else if may_doze && start.elapsed() > Duration::from_millis(20) {
                std::thread::sleep(Duration::from_micros(200));
            } else {
                std::thread::yield_now();
            }
        }
    }
}

impl ProcessGroup for Mpi {
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        self.with_world(|world| {
            let (len, mut lens) = (own.len() as i32, vec![0; world.size() as usize]);
            scope(|scope| {
                self.wait(world.immediate_all_gather_into(scope, &len, &mut lens[..]), true)
            });
            let starts = Vec::from_iter(
                lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))),
            );
            let mut all = vec![0_u8; lens.iter().sum::<i32>() as usize];
            let mut parts = PartitionMut::new(&mut all[..], &lens[..], &starts[..]);
            scope(|scope| {
                self.wait(world.immediate_all_gather_varcount_into(scope, own, &mut parts), false)
            });
            starts
                .iter()
                .zip(&lens)
                .map(|(&start, &len)| all[start as usize..][..len as usize].to_vec())
                .collect()
        })
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        self.with_world(|world| {
            for part in bytes.chunks_mut(MOST_VALUES) {
                scope(|scope| {
                    self.wait(world.process_at_rank(0).immediate_broadcast_into(scope, part), false)
                });
            }
        });
    }

    fn sum(&self, values: &mut [f32]) {
        self.with_world(|world| {
            for sums in values.chunks_mut(MOST_VALUES) {
                let (own, sum) = (sums.to_vec(), SystemOperation::sum());
                scope(|scope| {
                    self.wait(world.immediate_all_reduce_into(scope, &own[..], sums, sum), false)
                });
            }
        });
    }
}
