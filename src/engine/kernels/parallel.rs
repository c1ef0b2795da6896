//! Hands tasks to rayon's threads, and keeps these awake between kernels.
//!
//! A model's pass is thousands of short kernels. rayon's own threads sleep after a few microseconds
//! without work, and in a virtual machine waking one can take longer than a kernel does.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon::Yield;

/// A thread that has helped looks for more work until it has found none for this long.
const PATIENCE: Duration = Duration::from_millis(2);
/// It stops after this long in any case, since it may have been waiting for work of its own.
const STAY: Duration = Duration::from_millis(100);

thread_local! {
    /// Whether the thread is within [`in_pool`] or [`linger`], where it must not start to linger.
    static IS_ENGAGED: Cell<bool> = const { Cell::new(false) };
}

/// Runs a function when it is dropped, in a panic too.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn engaged<R>(body: impl FnOnce() -> R) -> R {
    let before = IS_ENGAGED.replace(true);
    let _restore = Finally(|| IS_ENGAGED.set(before));
    body()
}

/// Runs `body` on a thread of the pool, where its kernels start without waking one first.
pub(crate) fn in_pool<R: Send>(body: impl FnOnce() -> R + Send) -> R {
    rayon::scope(|_| engaged(body))
}

/// Does one of the pool's jobs, or else offers the core to another thread. Says if there was a job.
fn help() -> bool {
    let has_worked = rayon::yield_now() == Some(Yield::Executed);
    if !has_worked {
        std::thread::yield_now();
    }
    has_worked
}

fn linger() {
    if IS_ENGAGED.get() {
        return;
    }
    let start = Instant::now();
    let mut worked = start;
    engaged(|| {
        while worked.elapsed() < PATIENCE && start.elapsed() < STAY {
            if help() {
                worked = Instant::now();
            }
        }
    });
}

/// Tasks, of which each thread has a run of its own. One kernel after another then finds the same
/// rows in the same core's cache.
struct Runs<T> {
    tasks: Vec<Option<T>>,
    runs: Vec<Range<usize>>,
}

impl<T> Runs<T> {
    fn new(tasks: impl Iterator<Item = T>, threads: usize) -> Self {
        let tasks = Vec::from_iter(tasks.map(Some));
        let start = |thread| thread * tasks.len() / threads;
        Self { runs: (0..threads).map(|i| start(i)..start(i + 1)).collect(), tasks }
    }

    /// A thread that has finished its run takes the later half of the longest one.
    fn next(&mut self, thread: usize) -> Option<T> {
        let own = thread % self.runs.len();
        if self.runs[own].is_empty() {
            let longest = self.runs.iter_mut().max_by_key(|run| run.len())?;
            let middle = longest.start + longest.len() / 2;
            self.runs[own] = middle..std::mem::replace(&mut longest.end, middle);
        }
        self.tasks[self.runs[own].next()?].take()
    }
}

/// Runs `work` on each task, in any order.
pub(crate) fn for_each<T: Send>(
    tasks: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    work: impl Fn(T) + Sync,
) {
    let tasks = tasks.into_iter();
    let threads = tasks.len().min(rayon::current_num_threads());
    if threads <= 1 {
        return tasks.for_each(work);
    }
    let (tasks, helpers) = (Mutex::new(Runs::new(tasks, threads)), AtomicUsize::new(threads - 1));
    let next = || tasks.lock().next(rayon::current_thread_index().unwrap_or(0));
    let drain = || std::iter::from_fn(next).for_each(&work);
    rayon::scope(|scope| {
        for _ in 1..threads {
            scope.spawn(|_| {
                let _done = Finally(|| _ = helpers.fetch_sub(1, Ordering::Release));
                drain();
                if !IS_ENGAGED.get() {
                    rayon::spawn(linger);
                }
            });
        }
        engaged(|| {
            drain();
            while helpers.load(Ordering::Acquire) > 0 {
                help();
            }
        });
    });
}

/// [`for_each`] with results, in the order of the tasks.
pub(crate) fn map<T: Send, R: Send>(
    tasks: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    let tasks = tasks.into_iter();
    let mut results = Vec::from_iter((0..tasks.len()).map(|_| None));
    for_each(tasks.zip(&mut results), |(task, result)| *result = Some(work(task)));
    results.into_iter().flatten().collect()
}

/// A thread's idle scratch memory. It is taken out for use, since a thread that waits may start
/// another task.
pub(super) type Idle<T> = RefCell<Vec<T>>;

pub(super) fn with_idle<T: Default, R>(
    idle: &'static LocalKey<Idle<T>>,
    work: impl FnOnce(&mut T) -> R,
) -> R {
    let mut memory = idle.with_borrow_mut(Vec::pop).unwrap_or_default();
    let result = work(&mut memory);
    idle.with_borrow_mut(|idle| idle.push(memory));
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_on_several_threads_each_get_their_nested_results() {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
        let sums = |caller| map(0..40, |i: usize| map(0..i, |j| j + caller).iter().sum::<usize>());
        std::thread::scope(|scope| {
            for caller in 0..5 {
                let (pool, expected) = (&pool, (0..40).map(move |i| (caller..caller + i).sum()));
                let expected: Vec<usize> = expected.collect();
                scope.spawn(move || {
                    (0..50).for_each(|_| assert_eq!(pool.install(|| sums(caller)), expected))
                });
            }
        });
    }

    #[test]
    fn a_panic_in_any_task_reaches_the_caller() {
        for bad in 0..20 {
            let work = |task| {
                std::thread::sleep(Duration::from_micros(100));
                assert_ne!(task, bad);
            };
            assert!(std::panic::catch_unwind(|| for_each(0..20, work)).is_err());
        }
    }
}
